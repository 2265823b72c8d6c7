// Drawing primitives on a canvas.

import { TAU } from "./math.js";

const theme = getComputedStyle(document.documentElement);
const colorCache = new Map();
export function getColor(name) {
  if (!colorCache.has(name)) colorCache.set(name, theme.getPropertyValue(`--${name}`).trim() || name);
  return colorCache.get(name);
}

/** A canvas in CSS pixels that is resized with its container. */
export class CanvasSurface {
  width = 0;
  height = 0;
  rem = 14;

  constructor(canvas, onResize) {
    this.canvas = canvas;
    this.context = canvas.getContext("2d");
    new ResizeObserver(() => {
      [this.width, this.height] = [canvas.clientWidth, canvas.clientHeight];
      this.rem = parseFloat(theme.fontSize);
      canvas.width = Math.round(this.width * devicePixelRatio);
      canvas.height = Math.round(this.height * devicePixelRatio);
      this.context.scale(devicePixelRatio, devicePixelRatio);
      onResize();
    }).observe(canvas);
  }

  /** Clear the canvas and draw the background, from the cache unless `key` has changed. */
  drawCachedBackground(key, drawBackground) {
    const { context, canvas } = this, fullKey = [canvas.width, canvas.height, ...key];
    context.clearRect(0, 0, this.width, this.height);
    if (this.key?.every((part, i) => part === fullKey[i])) {
      context.drawImage(this.cachedImage, 0, 0, canvas.width / devicePixelRatio, canvas.height / devicePixelRatio);
      return;
    }
    drawBackground();
    this.key = fullKey;
    this.cachedImage = new OffscreenCanvas(canvas.width, canvas.height);
    this.cachedImage.getContext("2d").drawImage(canvas, 0, 0);
  }

  drawPath(buildPath, { fill, stroke, width = 1, alpha = 1, dash = [] }) {
    const context = this.context;
    context.beginPath();
    buildPath(context);
    context.globalAlpha = alpha;
    if (fill) {
      context.fillStyle = getColor(fill);
      context.fill();
    }
    if (stroke) {
      Object.assign(context, { strokeStyle: getColor(stroke), lineWidth: width });
      context.setLineDash(dash);
      context.stroke();
    }
    context.globalAlpha = 1;
  }

  drawCircle([x, y], radius, style) {
    this.drawPath((context) => context.arc(x, y, radius, 0, TAU), style);
  }

  drawLine(points, style) {
    this.drawPath((context) => points.forEach(([x, y]) => context.lineTo(x, y)), style);
  }

  drawCross([x, y], halfSize, style) {
    this.drawLine([[x - halfSize, y - halfSize], [x + halfSize, y + halfSize]], style);
    this.drawLine([[x - halfSize, y + halfSize], [x + halfSize, y - halfSize]], style);
  }

  /** A sensor that sent a label, in the color of the label's category. */
  drawSender(position, radius, { category }, isOutlined = true) {
    const outline = category === "overtaking" ? { stroke: "late", width: 2.5 } : { stroke: isOutlined && "#fff" };
    this.drawCircle(position, radius, { fill: category, ...outline });
  }

  drawQueryMarker(position) {
    this.drawCircle(position, 0.68 * this.rem, { fill: "ink", stroke: "#fff", width: 1.5 });
    this.drawText("?", [position[0], position[1] + 1], { fill: "#fff", size: 0.95, bold: true });
  }

  /** White text on a rounded rectangle. */
  drawBadge(text, [x, y], fill) {
    const style = { fill: "#fff", size: 1.05, bold: true }, rem = this.rem;
    const badgeWidth = this.drawText(text, [x, y], style) + rem;
    this.drawPath((context) => context.roundRect(x - badgeWidth / 2, y - 0.8 * rem, badgeWidth, 1.6 * rem, rem), { fill });
    this.drawText(text, [x, y + 1], style);
  }

  drawText(text, [x, y], { fill = "quiet", size = 0.82, align = "center", bold, halo, maxWidth } = {}) {
    const context = this.context;
    context.font = `${bold ? 700 : 400} ${size * this.rem}px ${theme.fontFamily}`;
    Object.assign(context, { textAlign: align, textBaseline: "middle", fillStyle: getColor(fill) });
    if (halo) {
      Object.assign(context, { strokeStyle: "#fff", lineWidth: 5, lineJoin: "round" });
      context.setLineDash([]);
      context.strokeText(text, x, y, maxWidth);
    }
    context.fillText(text, x, y, maxWidth);
    return context.measureText(text).width;
  }
}

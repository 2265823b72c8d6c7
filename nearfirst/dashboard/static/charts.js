// The round's timeline in measured time, and sparklines of all clients' recent queries.

import { CanvasSurface } from "./canvas.js";
import { computeExtent, computeTicks, lerp } from "./math.js";

export class Timeline {
  constructor(canvas, redraw) {
    this.surface = new CanvasSurface(canvas, redraw);
  }

  draw(round, frameState) {
    const surface = this.surface, { width, height, rem } = surface;
    if (!width) return;
    const axisY = height - 1.1 * rem, toX = (ms) => lerp(8, width - 8, ms / round.durationMs);
    surface.drawCachedBackground([round], () => {
      surface.drawLine([[8, axisY], [width - 8, axisY]], { stroke: "waiting" });
      if (!round) return;
      for (const tick of computeTicks(0, round.durationMs, 8)) {
        surface.drawLine([[toX(tick), axisY], [toX(tick), axisY + 3]], { stroke: "waiting" });
        if (toX(tick) < width - 1.5 * rem) surface.drawText(tick ? `${tick} ms` : "0", [toX(tick), axisY + 0.7 * rem]);
      }
      const drawMarker = (ms, fill, text, align) => {
        surface.drawLine([[toX(ms), 0], [toX(ms), axisY]], { stroke: fill, width: 2 });
        surface.drawText(text, [toX(ms) + (align === "left" ? 4 : -4), 0.45 * rem], { fill, align, bold: true });
      };
      const overlaps = (a, b) => Math.abs(toX(a) - toX(b)) < 4 * rem;
      for (const { kind, time_ms: ms } of round.messages) {
        if (kind === "query") drawMarker(ms, "ink", ms && overlaps(ms, 0) ? "" : ms ? "again" : "query", "left");
      }
      const sharesMarker = round.hasStop && overlaps(round.stop_ms, round.latency_ms);
      drawMarker(round.latency_ms, "ink", sharesMarker ? "" : "answer", "right");
      if (round.hasStop) drawMarker(round.stop_ms, "stop", sharesMarker ? "STOP, answer" : "STOP", "right");
      for (const label of round.labels.filter((label) => label.time_ms !== null)) {
        surface.drawCircle([toX(label.time_ms), axisY - 0.55 * rem], 0.28 * rem, { fill: label.category, alpha: 0.85 });
      }
    });
    if (!round || frameState.isFinished) return;
    surface.drawPath((context) => context.rect(toX(frameState.ms), 0, width, axisY - 1), { fill: "#fff", alpha: 0.75 });
    surface.drawCircle([toX(frameState.ms), axisY], 0.35 * rem, { fill: "ink" });
  }
}

export class Sparkline {
  values = [];

  constructor(canvas) {
    this.surface = new CanvasSurface(canvas, () => this.draw(this.values));
  }

  /** A bar for each value, from zero, with the latest on the right. */
  draw(values) {
    this.values = values;
    const { context, width, height } = this.surface, maximum = computeExtent(values)[1] || 1;
    const step = width / Math.max(values.length, 40);
    context.clearRect(0, 0, width, height);
    this.surface.drawLine([[0, height], [width, height]], { stroke: "line", width: 2 });
    const buildBars = () => values.forEach((value, i) => {
      context.rect(width - (values.length - i) * step, height, 0.75 * step, -Math.max(1, (height * value) / maximum));
    });
    this.surface.drawPath(buildBars, { fill: "used", alpha: 0.65 });
  }
}

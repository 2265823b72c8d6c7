// Numeric helpers.

export const TAU = 2 * Math.PI;
export const clamp = (value, low = 0, high = 1) => Math.min(high, Math.max(low, value));
export const lerp = (from, to, fraction) => from + (to - from) * fraction;
export const computeExtent = (values) =>
  values.reduce(([low, high], v) => [Math.min(low, v), Math.max(high, v)], [Infinity, -Infinity]);
export const computeMedian = (values) => {
  const sorted = values.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
};

/** About `count` round values in [low, high]. */
export function computeTicks(low, high, count) {
  const rawStep = (high - low) / count, power = 10 ** Math.floor(Math.log10(rawStep));
  const step = power * [1, 2, 5, 10].find((multiple) => multiple * power >= rawStep * 0.999);
  const first = Math.ceil(low / step), length = Math.floor(high / step) - first + 1;
  return Array.from({ length: length || 0 }, (_, i) => Number(((first + i) * step).toPrecision(12)));
}

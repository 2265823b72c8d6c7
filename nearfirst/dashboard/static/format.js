// Formats numbers and lists for display.

const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
export function formatNumber(value) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  return size >= 100 && size < 1e12 ? INTEGER_FORMAT.format(value) : String(Number(value.toPrecision(3)));
}
export const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

const MAX_LIST_ITEMS = 8;
export function formatList(items) {
  const omittedCount = items.length - MAX_LIST_ITEMS;
  return items.slice(0, MAX_LIST_ITEMS).join(", ") + (omittedCount > 0 ? ` and ${formatNumber(omittedCount)} more` : "");
}

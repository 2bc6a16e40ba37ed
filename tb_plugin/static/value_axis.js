import { axis } from "./plot.js";

/** How far above a line's usual values the axis reaches when outliers are ignored. */
const HEADROOM = { log: 1000, linear: 8 };
/** Plotly cannot place ticks near the ends of the range of a double. */
const LARGEST = 1e300;

/** @param {number} value @param {boolean} log */
export function drawable(value, log) {
  return Math.abs(value) < LARGEST && (!log || value > 0);
}

/**
 * The lowest and highest value that the axis has to show.
 * @param {number[][]} lines The drawable values of each line, in step order.
 * @param {boolean} log
 * @param {boolean} ignoreOutliers One run that blows up would otherwise flatten every other.
 * @returns {[number, number]}
 */
export function extent(lines, log, ignoreOutliers) {
  let [lowest, highest, usual] = [Infinity, -Infinity, 0];
  for (const values of lines.filter((each) => each.length)) {
    const sizes = Float64Array.from(values, Math.abs).sort();
    usual = Math.max(usual, Math.abs(values[0]), sizes[(sizes.length - 1) >> 1]);
  }
  const reach = ignoreOutliers && usual > 0 ? usual * HEADROOM[log ? "log" : "linear"] : Infinity;
  for (const value of lines.flat().filter((each) => Math.abs(each) <= reach)) {
    [lowest, highest] = [Math.min(lowest, value), Math.max(highest, value)];
  }
  return lowest <= highest ? [lowest, highest] : [log ? 0.1 : 0, 1];
}

/** A vertical axis with a little room around `[lowest, highest]`. @param {[number, number]} ends @param {boolean} log */
export function valueAxis(ends, log) {
  const [low, high] = log ? ends.map(Math.log10) : ends;
  const flat = high - low <= (log ? 1e-4 : 1e-4 * Math.abs(high));
  const room = flat ? (log ? 0.3 : Math.abs(high) * 0.1 || 1) : (high - low) * 0.07;
  const span = high - low + 2 * room;
  const ticks = !log || span < 0.8 ? { nticks: 7 } : { dtick: span < 2.5 ? "D2" : Math.ceil(span / 6) };
  const range = [low - room, high + room];
  return {
    layout: axis({ type: log ? "log" : "linear", range, tickformat: ".4~g", minorloglabels: "complete", ...ticks }),
    shown: log ? range.map((each) => 10 ** each) : range,
  };
}

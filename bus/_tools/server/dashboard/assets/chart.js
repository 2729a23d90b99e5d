// A small chart over time. The SVG stretches to its box, so the labels are HTML beside it.

import { h, svg } from "./dom.js";

const HEIGHT = 100;
const TIME_TOPS = [1, 2, 10, 30, 60, 240, 600, 1800, 3600, 4 * 3600, 12 * 3600, 86400, 4 * 86400];

export function roundTop(most) {
  const power = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return power * [2, 4, 6, 8, 10].find((factor) => factor * power >= most);
}

export const roundTimeTop = (most) => TIME_TOPS.find((top) => top >= most) ?? 86400 * roundTop(most / 86400);

/** The stretches of points between the gaps, which are nulls. */
function stretches(values, top) {
  const found = [[]];
  values.forEach((value, x) => {
    if (value === null) found.push([]);
    else found.at(-1).push([x, +(HEIGHT - (HEIGHT * value) / top).toFixed(2)]);
  });
  return found.filter((points) => points.length);
}

function line({ values, tone, isBare }, top) {
  const all = stretches(values, top);
  const area = (points) => `M${points[0][0]},${HEIGHT}L${points.join(" ")}V${HEIGHT}Z`;
  return svg(
    "g",
    { class: tone },
    !isBare && svg("path.area", { d: all.map(area).join("") }),
    svg("path.line", { class: isBare && "bare", d: all.map((points) => `M${points.join(" ")}h0`).join("") }),
  );
}

/** A line is { name, values, tone }. `cursor` is the index that is pointed at, or null for the latest. */
export function chart({ title, lines, format, unit = "", round = roundTop, timeAt, cursor, point }) {
  const last = lines[0].values.length - 1;
  const top = round(Math.max(...lines.flatMap(({ values }) => values)));
  const index = cursor ?? last;
  const within = (x) => Math.max(0, Math.min(last, Math.round(x)));

  function onpointermove({ currentTarget, clientX }) {
    const box = currentTarget.getBoundingClientRect();
    point(within(((clientX - box.left) / box.width) * last));
  }

  function onkeydown(event) {
    const to = { ArrowLeft: index - 1, ArrowRight: index + 1, Home: 0, End: last }[event.key];
    if (to === undefined) return;
    event.preventDefault();
    point(within(to));
  }

  const said = ({ values }) => (values[index] === null ? "no reading" : format(values[index]) + unit);
  const moment = cursor === null ? "now" : timeAt(index);
  const leave = () => point(null);
  const slider = {
    role: "slider",
    tabindex: 0,
    "aria-label": `${title} over time`,
    "aria-valuemax": last,
    "aria-valuenow": index,
    "aria-valuetext": `${moment}: ${lines.map((each) => `${said(each)} ${each.name}`).join(", ")}`,
  };
  return h(
    "section.card.chart",
    h("header", h("h2", title), h("span.faint", moment)),
    h(
      "p.readout",
      lines.map((each) => h("span", { class: each.tone }, h("b", said(each)), ` ${each.name}`)),
    ),
    h(
      "div.plot",
      h(
        "div.levels",
        { "aria-hidden": "true" },
        [top, top / 2, 0].map((level) => h("span", format(level))),
      ),
      svg(
        "svg",
        {
          viewBox: `0 0 ${last} ${HEIGHT}`,
          preserveAspectRatio: "none",
          ...slider,
          onpointermove,
          onkeydown,
          onpointerleave: leave,
          onblur: leave,
        },
        svg("path.grid", { d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${last}`).join("") }),
        lines.toReversed().map((each) => line(each, top)),
        cursor !== null && svg("path.cursor", { d: `M${cursor},0V${HEIGHT}` }),
      ),
      h("div.times", { "aria-hidden": "true" }, h("span", timeAt(0)), h("span", timeAt(last / 2)), h("span", "now")),
    ),
  );
}

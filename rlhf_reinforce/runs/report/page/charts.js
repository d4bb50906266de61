// The charts. Plotly reads some HTML in labels, so it gets only numbers, and the page draws titles and legends.

/** Returns the function that plots it, to be called once all charts have their places, and so their widths. */
function addChart({ title, subtitle, lines }, { compared, lastStep, rescalings }) {
  const card = add(byId("charts"), "div", "card chart");
  const heading = add(card, "h3", "row");
  add(heading, "bdi", "", title);
  if (subtitle) add(heading, "bdi", "note", subtitle);
  const legend = add(card, "div", "row legend");
  const plot = add(card, "div", "plot");

  const switchedOff = new Set();
  const shownLines = () => lines.filter((line) => !switchedOff.has(line));
  const draw = () => {
    const shown = shownLines();
    const traces = [...shown.flatMap(bandTraces), ...shown.map(lineTrace)];
    const frame = { ...layout(shown, lastStep), shapes: rescalings.map(rescalingMark) };
    return Plotly.react(plot, traces, frame, { responsive: true, displayModeBar: false });
  };

  for (const line of compared || lines.length > 1 ? lines : []) {
    const button = add(legend, "button");
    addSwatch(button, line.style);
    add(button, "bdi", "", line.label);
    button.ariaPressed = true;
    button.onclick = () => {
      if (!switchedOff.delete(line)) switchedOff.add(line);
      button.ariaPressed = !switchedOff.has(line);
      draw();
    };
  }
  return () => draw().then(() => followPointer(card, plot, shownLines));
}

/** The line breaks where nothing was measured. A point with no neighbour would be invisible without its marker. */
function lineTrace({ x, y, style }) {
  const { colour, dashed } = lineStyle(style);
  const isMarked = (place) => x.length < 25 || (y[place - 1] == null && y[place + 1] == null);
  const sizes = y.map((value, place) => (value != null && isMarked(place) ? 5 : 0));
  return {
    x,
    y,
    mode: sizes.some(Boolean) ? "lines+markers" : "lines",
    line: { color: colour, width: 1.6, dash: dashed ? "dot" : "solid" },
    marker: { size: sizes, opacity: 1, line: { width: 0 } },
    cliponaxis: false,
    hoverinfo: "none", // unlike "skip", this still sends events
  };
}

/** The 95% interval, as one shape for each unbroken stretch. A stretch of one point is drawn as a bar. */
function bandTraces({ x, low, high, style }) {
  if (!low) return [];
  const stretches = [[]];
  x.forEach((_, place) => (low[place] == null ? stretches.push([]) : stretches.at(-1).push(place)));
  const shade = lineStyle(style).colour + "22";
  return stretches.filter((places) => places.length).map((places) => {
    const back = [...places].reverse();
    return {
      x: [...places, ...back].map((place) => x[place]),
      y: [...places.map((place) => low[place]), ...back.map((place) => high[place])],
      mode: "lines",
      line: { color: shade, width: places.length === 1 ? 8 : 0 },
      fill: "toself",
      fillcolor: shade,
      hoverinfo: "skip",
    };
  });
}

/** A dashed line just before the first step of a resume that changed what is measured. */
function rescalingMark({ step, style }) {
  const line = { color: lineStyle(style).colour, width: 1, dash: "dash" };
  return { type: "line", x0: step - 0.5, x1: step - 0.5, yref: "paper", y0: 0, y1: 1, line };
}

function layout(lines, lastStep) {
  const grid = { zeroline: false, gridcolor: "#eef0f3", automargin: true };
  const margin = lastStep / 50;
  return {
    margin: { l: 36, r: 8, t: 10, b: 30 },
    font: { size: 11, family: "system-ui, sans-serif", color: "#4b5563" },
    separators: ".", // none between thousands
    showlegend: false,
    hovermode: "x",
    hoverdistance: -1,
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger has to scroll the page
    xaxis: {
      ...grid,
      title: { text: "step", standoff: 4 },
      range: [-margin, lastStep + margin],
      ...(lastStep < 8 && { dtick: 1 }),
      showspikes: true,
      spikemode: "across",
      spikesnap: "hovered data",
      spikedash: "solid",
      spikethickness: -2, // Plotly adds a white line that is 2 wider
      spikecolor: "#9ca3af",
    },
    yaxis: { ...grid, exponentformat: "e", minexponent: 4, nticks: 7, ...valueRange(lines) },
  };
}

/** The axis starts at 0, unless that would flatten the curve, as it would one from 1000 to 1001. */
function valueRange(lines) {
  const values = lines.flatMap((line) => line.y).filter((value) => value != null);
  const [least, most] = [Math.min(...values), Math.max(...values)];
  if (least === 0 && most === 0) return { range: [-0.05, 1] };
  const farFromZero = most > least && most - least < Math.max(most, -least) / 4;
  return { rangemode: farFromZero ? "normal" : "tozero" };
}

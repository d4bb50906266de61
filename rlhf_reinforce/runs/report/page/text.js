// Text and numbers as the page shows them. `add` is the only way in which text enters the page, so it stays text.

const CONTROLS = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569"];

function byId(id) {
  return document.getElementById(id);
}

/** Appends an element, and spells out the characters that would hide or reorder its text. */
function add(parent, tag, className = "", text = "") {
  const element = document.createElement(tag);
  element.className = className;
  element.textContent = String(text).replace(CONTROLS, (character) => {
    const code = character.charCodeAt(0);
    return (code < 256 ? "\\x" : "\\u") + code.toString(16).padStart(2, "0");
  });
  return parent.appendChild(element);
}

/** A name and its value. Each is isolated, so that right-to-left text in one cannot move the other. */
function addPair(parent, name, value, className = "") {
  const pair = add(parent, "div", className);
  add(pair, "bdi", "", name);
  pair.append(" ");
  add(pair, "bdi", "", value);
  return pair;
}

/** The look of a run's line, or a metric's. Once the colours are used up, they come again with dashes. */
function lineStyle(index) {
  return { colour: COLOURS[index % COLOURS.length], dashed: index >= COLOURS.length };
}

function addSwatch(parent, index) {
  const { colour, dashed } = lineStyle(index);
  add(parent, "i", "swatch").style.borderTop = `3px ${dashed ? "dotted" : "solid"} ${colour}`;
}

/** Three significant digits or three decimals, whichever says more, and `more` digits besides. */
function formatNumber(value, more = 0) {
  const wholeDigits = Math.max(Math.floor(Math.log10(Math.abs(value))) + 1, 0);
  const rounded = Number(value.toPrecision(Math.min(wholeDigits + 3 + more, 15)));
  return rounded && Math.abs(rounded) < 1e-3 ? rounded.toExponential() : String(rounded);
}

/** A formatter under which no two of these values read the same, unless only rounding error parts them. */
function formatterFor(values) {
  const known = values.filter((value) => value != null);
  const readings = (more) => new Set(known.map((value) => formatNumber(value, more))).size;
  const distinct = readings(6);
  let more = 0;
  while (readings(more) < distinct) more++;
  return (value) => (value == null ? "none" : formatNumber(value, more));
}

/** Only all reads as 100%, and only none as 0%. */
function formatPercent(share) {
  if (share > 0 && share < 0.01) return "under 1%";
  return share > 0.99 && share < 1 ? "over 99%" : `${Math.round(share * 100)}%`;
}

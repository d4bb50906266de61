// The samples of one step, and the slider that chooses it.

function showSamples(runs) {
  byId("samples").hidden = !runs.some((run) => run.samples.length);
  const choice = byId("run");
  choice.hidden = runs.length === 1;
  for (const run of runs) add(choice, "option", "", run.name);
  choice.onchange = () => showSlider(runs[choice.selectedIndex]);
  choice.selectedIndex = Math.max(runs.findIndex((run) => run.samples.length), 0);
  choice.onchange();
}

function showSlider(run) {
  const stepsOf = (groups) => [...new Set(groups.map((group) => group.step))];
  const steps = stepsOf(run.samples);
  const evaluated = stepsOf(run.samples.filter((group) => group.split === "eval"));
  const trained = stepsOf(run.samples.filter((group) => group.split === "train"));

  const slider = byId("step");
  const last = Math.max(steps.length - 1, 0);
  const moveTo = (place) => {
    slider.value = place;
    slider.ariaValueText = byId("at").textContent = steps.length ? `step ${steps[place]}` : "no samples";
    showGroups(run.samples.filter((group) => group.step === steps[place]));
  };
  slider.max = last;
  slider.oninput = () => moveTo(slider.valueAsNumber);
  moveTo(last);

  byId("marks").replaceChildren();
  for (const step of evaluated) {
    const mark = add(byId("marks"), "button", "", "▲");
    mark.title = mark.ariaLabel = `Evaluation at step ${step}`;
    mark.style.left = `${(100 * steps.indexOf(step)) / Math.max(last, 1)}%`;
    mark.onclick = () => moveTo(steps.indexOf(step));
  }

  const missing = [
    trained.length < run.logged.train && `${trained.length} of ${run.logged.train} training steps`,
    evaluated.length < run.logged.eval && `${evaluated.length} of ${run.logged.eval} evaluations`,
  ].filter(Boolean);
  byId("shown").textContent = [
    evaluated.length && "▲ marks an evaluation.",
    missing.length && `The page holds ${missing.join(" and ")}; samples.jsonl has them all.`,
  ].filter(Boolean).join(" ");
}

function showGroups(groups) {
  byId("groups").replaceChildren();
  for (const { split, prompt, answer, completions } of groups) {
    const card = add(byId("groups"), "div", "card");
    add(card, "h3", "", split === "eval" ? "Evaluation prompt" : "Training prompt");
    for (const { role, text } of prompt) addTurn(card, role ?? "text", text);
    if (answer != null) addTurn(card, "gold answer", answer);

    const format = formatterFor(completions.flatMap(({ reward, rewards }) => [reward, ...Object.values(rewards)]));
    for (const completion of completions) addCompletion(card, completion, format);
  }
}

/** The role stands apart from the text, which can then run from right to left. */
function addTurn(card, role, text) {
  const turn = add(card, "div", "turn");
  add(turn, "div", "note", role);
  add(turn, "div", "text", text);
}

function addCompletion(card, { text, reward, advantage, tokens, finished, rewards, extra }, format) {
  const row = add(card, "div", "completion");
  if (advantage) row.classList.add(advantage > 0 ? "up" : "down");

  const scores = add(row, "div", "row");
  if (reward == null) add(scores, "span", "alert", "unscored");
  else add(scores, "b", "", `reward ${format(reward)}`);
  if (advantage != null) add(scores, "span", "note", `advantage ${formatNumber(advantage)}`);

  add(row, "div", "text", text);

  const details = add(row, "div", "row note");
  add(details, "span", "", `${tokens} token${tokens === 1 ? "" : "s"}${finished ? "" : ", cut off"}`);
  const parts = Object.entries(rewards);
  if (parts.length > 1 || parts[0]?.[1] !== reward) {
    for (const [name, value] of parts) addPair(details, `${name}:`, format(value));
  }
  for (const [name, value] of Object.entries(extra)) addPair(details, `${name}:`, value);
}

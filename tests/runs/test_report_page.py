"""What a reader sees of the report, in a real browser."""

import re
import shutil
from dataclasses import asdict
from datetime import datetime
from pathlib import Path

import pytest

from rlhf_reinforce import RewardConfig
from rlhf_reinforce.runs import changes, logs, write_report
from tests.support.browser import Browser
from tests.support.curves import constant, history, ramp, through
from tests.support.groups import group
from tests.support.logged_runs import logged_run, steps

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

MARKUP = '</script><script>document.title="ran"</script><img src=x><!--<script> $data %{y} &amp;'
RELEASED_RUN = Path(__file__).parents[1] / "fixtures" / "format_1" / "run"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def show(browser):
    def show(*folders, width=1280):
        browser.open(write_report(list(folders), Path("page.html")), width)
        return browser

    return show


def chart(page, title):
    return f".chart:nth-child({page.texts('.chart h3').index(title) + 1})"


def point_at(page, title, step):
    """Moves the mouse to a step of a chart, and returns what the page then says there."""
    card = chart(page, title)
    where = """{
        e.scrollIntoView();
        const box = e.querySelector(".nsewdrag").getBoundingClientRect(), [from, to] = e.layout.xaxis.range;
        return [box.left + box.width * (STEP - from) / (to - from), box.top + box.height / 2];
    }"""
    (place,) = page.each(f"{card} .plot", where.replace("STEP", str(step)))
    page.move_mouse(0, 0)
    page.evaluate("new Promise(done => setTimeout(done, 60))")  # Plotly handles a move at most every 50 ms
    page.move_mouse(*place)
    page.evaluate("new Promise(done => setTimeout(done, 60))")
    (readout,) = page.texts(f"{card} .readout")
    return readout


def test_a_single_evaluation_is_one_figure_with_its_step_and_the_page_says_when_it_was_written(show):
    before = datetime.now().replace(microsecond=0)
    lines = steps(40, {"reward": constant(0.155)}, every=100, reward=ramp(0.1, 0.6, 50))
    page = show(logged_run("run", lines, max_steps=100))
    assert page.texts(".figure") == ["reward 0.100 step 1 → 0.470 mean of steps 36 to 40", "eval_reward 0.155 step 0"]
    assert page.texts(".run > h3") == ["step 40 of 100"]
    written = datetime.fromisoformat(re.match(r"Written (\S+ \S+)", page.texts("#written")[0])[1])
    assert before <= written <= datetime.now()


def test_a_long_run_shows_its_true_start_and_every_evaluation(show):
    reward = ramp(0.125, 0.9, 20)
    lines = steps(10_000, {"reward": reward}, every=500, reward=reward)
    page = show(logged_run("run", lines, lambda line: [group([0.0, 1.0], f"at {line['step']} " + "x" * 500)]))
    assert page.texts(".figure")[0] == "reward 0.125 step 1 → 0.900 mean of steps 9991 to 10000"
    assert page.each(f"{chart(page, 'Reward')} .plot", "[e.data[0].x[0], e.data[0].y[0]]") == [[1, 0.125]]
    assert re.fullmatch(r"step \d+ reward 0.9 mean of steps \d+ to \d+", point_at(page, "Reward", 5000))

    evaluated = range(0, 10_001, 500)
    assert page.each("#marks button", "e.title") == [f"Evaluation at step {step}" for step in evaluated]
    shown = page.each("#marks button", "(e.click(), document.querySelector('#groups .card').innerText)")
    for step, text in zip(evaluated, shown, strict=True):
        assert text.startswith("Evaluation prompt") and f"at {step} x" in text
    assert re.search(r"holds \d+ of 10000 training steps;", page.texts("#shown")[0])


@pytest.mark.parametrize(
    ("lines", "diagnosis", "setting"),
    [
        (history(constant(0.3)), "Reward has not risen", "learning_rate"),
        (history(through((1, 0.1), (40, 0.8), (60, 0.8), (70, 0.1))), "Reward has fallen", "learning_rate"),
        (history(constant(0.3), skipped_updates=constant(1)), "Updates are being skipped", "dtype: float32"),
    ],
    ids=["flat", "collapsed", "skipped"],
)
def test_a_run_that_does_not_learn_is_told_what_to_change(show, lines, diagnosis, setting):
    page = show(logged_run("run", lines))
    (finding,) = page.texts(".finding")
    assert diagnosis in finding and setting in page.texts(".finding code") and not page.texts(".run .verdict")


def test_a_fault_that_has_passed_is_marked_as_over(show):
    page = show(logged_run("run", history(through((30, 0.0), (60, 0.7)))))
    assert page.texts(".finding") == page.texts(".finding.over")
    (finding,) = page.texts(".finding")
    assert re.fullmatch(r"Over since step [34]\d: rewards did not vary \(found at step 10\)\.", finding)
    assert page.texts(".run .verdict") == ["No fault holds now."]


def test_a_comparison_shows_only_true_values_and_names_its_runs_on_every_chart(show):
    short = logged_run("short", steps(50, {"reward": constant(0.2)}, 25, reward=lambda step: step / 100))
    long = logged_run("long", steps(100, {"reward": constant(0.3)}, 20, reward=lambda step: step / 200))
    page = show(short, long)
    assert point_at(page, "Reward", 50) == "step 50 short 0.5 long 0.25"
    assert point_at(page, "Reward", 55) == "step 55 long 0.275"
    assert point_at(page, "Reward", 51) == "step 51 long 0.255"
    assert point_at(page, "Evaluation", 26) == "step 25 short 0.2"
    assert page.texts(".legend") == ["short long"] * 2
    assert page.texts("#differences .setting") == ["run short long", "max_steps 50 100"]

    page.each(f"{chart(page, 'Reward')} .legend button:first-child", "e.click()")
    assert point_at(page, "Reward", 50) == "step 50 long 0.25"


@pytest.mark.parametrize(("low", "high"), [(1000.0, 1001.2), (-1001.2, -1000.0), (0.50001, 0.50004), (1e-6, 3e-6)])
def test_rewards_that_are_close_are_told_apart(show, low, high):
    rewards = [low, (low + high) / 2, high]
    page = show(logged_run("run", steps(5, reward=ramp(low, high, 4)), lambda line: [group(rewards)]))
    assert list(map(float, page.texts(".value"))) == [low, high]
    shown = [float(text.split()[1]) for text in page.texts(".completion b")]
    assert shown == pytest.approx(rewards, abs=(high - low) / 5)
    assert len({point_at(page, "Reward", step).split()[-1] for step in (1, 2, 3)}) == 3
    ticks = page.each(".ytick text", "e.textContent")
    assert len(set(ticks)) == len(ticks) > 2
    assert page.each(".js-line", "e.getBBox().height")[0] > 90  # of about 170 px


def test_a_logged_value_is_charted_even_if_it_comes_only_now_and_then(show):
    curves = {"judge/retries": lambda step: step if step % 10 == 0 else None, "reward": constant(0.5)}
    page = show(logged_run("run", steps(40, {"judge/retries": constant(7)}, every=40, **curves)))
    assert point_at(page, "judge/retries", 19) == "step 20 judge/retries 20"
    assert point_at(page, "judge/retries", 40) == "step 40 judge/retries 40 eval_judge/retries 7"
    widths = page.each(f"{chart(page, 'judge/retries')} .point", "e.getBBox().width")
    assert sum(width > 0 for width in widths) == 6


def test_the_unscored_share_stands_beside_every_mean_and_unscored_steps_are_a_gap(show):
    def silent(step):
        return 10 < step <= 40

    training = {"reward": lambda step: None if silent(step) else 0.5, "unscored_ratio": lambda s: max(silent(s), 0.25)}
    parts = {"rewards/a/mean": constant(0.5), "rewards/a/unscored_ratio": constant(0.75), "rewards/b/mean": constant(1)}
    evaluation = {"reward": constant(1.0), "unscored_ratio": constant(28 / 30)}
    page = show(logged_run("run", steps(50, evaluation, 100, **training, **parts), lambda line: [group([1.0, None])]))
    assert page.texts(".figure") == [
        "reward 0.500 25% unscored step 1 → 0.500 25% unscored mean of steps 44 to 50",
        "eval_reward 1.000 93% unscored step 0",
    ]
    assert point_at(page, "Reward", 5) == "step 5 reward 0.5 25% unscored"
    assert point_at(page, "Reward a", 5) == "step 5 rewards/a/mean 0.5 75% unscored"
    assert len(page.each(f"{chart(page, 'Reward')} .js-line", "1")) == 2
    assert "Share unscored" in page.texts(".chart h3") and page.texts(".completion .alert") == ["unscored"]
    assert any("left 93% of its completions unscored" in finding for finding in page.texts(".finding"))


@pytest.mark.parametrize("runs", [1, 4])
def test_a_narrow_window_is_readable(show, runs):
    path, word = "/data/" + "a_very_long_folder_name/" * 8, "w" * 300
    scored = group([0.25, None], f"an answer {word}", note=word)
    lines = list(steps(3, {"reward": constant(0.5)}, reward=constant(0.5), **{word: constant(1), "a": constant(2)}))
    folders = [
        logged_run(f"{'run_' * 30}{n}", lines, lambda line: [scored], model=f"{path}{n}", dataset=path)
        for n in range(runs)
    ]
    page = show(*folders, width=390)
    page.each("details", "e.open = true")
    assert point_at(page, word, 2).startswith("step 2")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert min(page.each(".completion .text, .turn .text, .setting > div", "e.offsetWidth")) > 300


def test_right_to_left_text_keeps_its_order(show):
    first, last = "ما هو ناتج", "من فضلك"
    chat = [{"role": "user", "content": f"{first} (number only) {last}"}]
    page = show(logged_run("run", steps(1, reward=constant(0.5)), lambda line: [group([0.5], prompt=chat)]))
    left_edge = "(range => (range.setStart(e.firstChild, AT), range.getBoundingClientRect().left))(new Range())"
    start, end = (page.each(".turn .text", left_edge.replace("AT", at))[0] for at in ("1", "e.firstChild.length - 1"))
    assert start > end + 100 and page.texts(".turn .note")[0] == "user"


def test_all_text_stays_text(show):
    chat = [{"role": MARKUP, "content": f"asked {MARKUP}"}]
    lines = list(steps(12, reward=constant(0.5), **{f"rewards/{MARKUP}/mean": constant(1), "rewards/y/mean": abs}))

    def groups(line):
        return [group([0.25, 0.75], f"said {line['step']} \x1b[31m\u202e{MARKUP}", chat, **{MARKUP: [MARKUP]})]

    page = show(logged_run("<img src=x>", lines, groups), logged_run("b", lines, groups, system_prompt=MARKUP))
    page.each("#step", "(e.value = 2, e.dispatchEvent(new Event('input')))")
    assert page.texts(".completion .text") == [f"said 3 \\x1b[31m\\u202e{MARKUP}"] * 2
    assert page.texts(".turn")[0] == f"{MARKUP} asked {MARKUP}"
    assert point_at(page, f"Reward {MARKUP}", 3) == "step 3 <img src=x> 1 b 1"
    assert f"system_prompt null {MARKUP}" in page.texts("#differences .setting")
    assert page.evaluate("[document.title, document.images.length]") == ["2 runs compared", 0]


def test_a_run_stored_by_the_first_release_is_shown(show):
    page = show(RELEASED_RUN)
    assert page.texts(".figure") == [
        "reward 0.375 step 1 → 0.750 step 2",
        "eval_reward 0.000 step 0 95% CI 0.000 to 0.434 → 0.000 step 2 95% CI 0.000 to 0.434",
    ]
    assert page.texts(".chart h3") == [
        *("Reward", "Evaluation", "Completion length, tokens", "Share cut off", "Share of groups with equal rewards"),
        *("Entropy per token", "KL per token", "Loss", "Value loss", "Gradient norm", "Learning rate"),
        *("Seconds by stage", "Tokens a second"),
    ]
    assert page.texts(".run .verdict") == ["Too few steps for a full diagnosis."]
    assert len(page.texts("#marks button")) == 2 and "advantage" in page.texts(".completion")[-1]


def test_a_reward_models_run_shows_its_accuracy_and_claims_no_diagnosis(show):
    curves = {"loss": constant(0.6), "accuracy": through((0, 0.5), (20, 0.7)), "margin": constant(0.1)}
    page = show(logged_run("run", steps(40, curves, 40, **curves), lambda line: [], RewardConfig))
    assert page.texts(".figure") == [
        "accuracy 0.510 step 1 → 0.700 mean of steps 36 to 40",
        "eval_accuracy 0.500 step 0 → 0.700 step 40",
    ]
    assert page.texts(".chart h3") == ["Accuracy", "Evaluation", "Margin", "Loss"]
    assert not page.texts("#samples, .run .verdict, .finding")


def test_figures_start_anew_where_a_resume_changed_the_rewards(show):
    def reward(step):
        return 10 * step if step <= 30 else (step - 30) / 100

    folder = logged_run("run", steps(60, {"reward": reward}, reward=reward))
    options = {"rewards": [[{"use": "judge.py:score", "rubric": "private text"}], ["math"]]}
    logs.append(folder / changes.CHANGES, [asdict(changes.Change(31, options, {"reward": 31, "eval_reward": 31}))])
    page = show(folder)
    assert page.texts(".figure") == [
        "reward 0.010 step 31 → 0.265 mean of steps 53 to 60",
        "eval_reward 0.100 step 40 → 0.300 step 60",
    ]
    assert page.texts(".change")[0].startswith("A resume at step 31 changed rewards. Values of reward and")
    assert len(page.each(".shapelayer path", "1")) == 2 and not page.texts(".finding")
    assert "private text" not in Path("page.html").read_text("utf-8")

import pytest

from rlhf_reinforce import Config
from rlhf_reinforce.runs import Run
from rlhf_reinforce.runs.wording import figures, headline, percent


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ({"reward": 0.5, "unscored_ratio": 0.0, "loss": 0.1}, "reward 0.500"),
        ({"reward": 0.5, "unscored_ratio": 0.25}, "reward 0.500 (25% unscored)"),
        ({"unscored_ratio": 1.0, "loss": 0.0}, "reward none (100% unscored)"),
        ({"reward": 2e-5, "accuracy": 0.9}, "reward 2.00e-05"),
        ({"eval_reward": 1.0, "eval_unscored_ratio": 28 / 30}, "eval_reward 1.000 (93% unscored)"),
        ({"eval_loss": 0.5, "eval_accuracy": 0.75}, "eval_accuracy 0.750"),
    ],
)
def test_a_mean_is_said_with_the_share_that_it_leaves_out(line, said, capsys, caplog):
    line = {"step": 1} | line
    assert headline(line) == said
    with caplog.at_level("INFO", "rlhf_reinforce"), Run(Config(output_dir="run")) as run:
        run.begin()
        run.log(1, line)
    assert said in capsys.readouterr().err + caplog.text


def test_only_none_is_0_and_only_all_is_100_percent():
    assert list(map(percent, (0, 0.001, 0.5, 0.999, 1))) == ["0%", "under 1%", "50%", "over 99%", "100%"]


def test_figures_get_the_decimals_that_tell_them_apart():
    assert figures(1000.0, 1001.2) == ["1000.000", "1001.200"]
    assert figures(0.50001, 0.50002) == ["0.50001", "0.50002"]
    assert figures(0.3, 0.1 + 0.2) == ["0.300", "0.300"]

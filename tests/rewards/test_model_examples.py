import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlhf_reinforce import Config, RewardConfig, RewardTrainer, Trainer
from rlhf_reinforce.cli import main
from rlhf_reinforce.recipe import load_recipe
from tests.support.classifiers import assistant, classifier, user
from tests.support.tiny import tiny_tokenizer

ROOT = Path(__file__).parents[2]


def example(file, name):
    return runpy.run_path(str(ROOT / "reward_models" / file))[name]


def test_keywords_count_as_whole_words_and_a_row_without_any_is_unscored():
    completions = ["A Cat in a category", assistant("dogma"), "x"]
    assert example("keywords.py", "keywords_used")(completions, ["cat, hat", ["dog"], None]) == [0.5, 0, None]


def test_a_repeat_is_penalised_at_the_token_that_completes_it():
    assert example("repetition.py", "no_repeats")([[1, 2, 1, 2, 1, 3], [7]], size=2) == [[0, 0, 0, -1, -1, 0], [0]]


def test_the_judge_gives_the_odds_of_yes_against_no_whatever_the_batch(model_dir):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(model_dir), AutoTokenizer.from_pretrained(model_dir)
    replies, expected = ["a", "a longer one", "b"], []
    for reply in replies:
        chat = user(f"Request:\nq\n\nReply:\n{reply}\n\ngood? Answer y or n.")
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        yes, no = model(inputs["input_ids"]).logits[0, -1, tokenizer.convert_tokens_to_ids(["y", "n"])]
        expected.append(torch.sigmoid(yes - no).item())
    judge = example("judge.py", "Judge")(model_dir, "good?", "y", "n", batch_size=2)
    assert judge(["q"] * 3, replies) == pytest.approx(expected, abs=1e-5)


def test_the_examples_train_as_their_headers_say(model_dir):
    folder = ROOT / "reward_models"
    rewards = [
        f"{folder}/keywords.py:keywords_used",
        {"use": f"{folder}/repetition.py:no_repeats", "size": 3, "weight": 0.1},
        {"use": f"{folder}/judge.py:Judge", "model": model_dir, "yes": "y", "no": "n"},
    ]
    config = Config(prompts_per_step=1, num_generations=2, max_completion_length=4)
    step = Trainer(model_dir, [{"prompt": user("q"), "keywords": "a"}], rewards, config).step()
    assert {"rewards/keywords_used/mean", "rewards/no_repeats/mean", "rewards/Judge/mean"} <= step.metrics.keys()


def test_no_held_out_sentiment_prompt_is_trained_on():
    config = load_recipe("sentiment", Config)
    train, held_out = (set(Path(file).read_text().splitlines()) for file in (config.dataset, config.eval_dataset))
    assert held_out and train.isdisjoint(held_out)


def test_the_chain_from_pairs_to_a_policy_runs_with_tiny_models(model_dir):
    classifier("bert", num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}).save_pretrained("sst")
    tiny_tokenizer(chat_template=None).save_pretrained("sst")
    for folder in ("recipes", "reward_models"):
        shutil.copytree(ROOT / folder, folder)
    for path in [Path("recipes/sentiment.yaml"), *Path("reward_models").glob("*.yaml")]:
        text = path.read_text().replace("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "../sst")
        path.write_text(yaml.safe_dump(yaml.safe_load(text) | {"model": model_dir, "max_steps": 1, "warmup_steps": 0}))
    for path in Path("recipes").glob("sentiment_*.jsonl"):
        path.write_text("\n".join(path.read_text().splitlines()[:6]))

    options = ["--replies", "4", "--gap", "0"]
    example("label_pairs.py", "main")(["recipes/sentiment.yaml", "runs/sentiment-pairs.jsonl", *options])
    main(["train-reward", "reward_models/sentiment_reward.yaml"])
    for recipe, reward in [("recipes/sentiment", "positive"), ("reward_models/sentiment_policy", "sentiment-reward")]:
        metrics = Trainer(config=load_recipe(f"{recipe}.yaml", Config)).step().metrics
        assert 0 < metrics[f"rewards/{reward}/mean"] < 1 and metrics["grad_norm"] > 0

    rows = [json.loads(line) for line in Path("runs/sentiment-pairs.jsonl").read_text().splitlines()]
    rows = [row | {"prompt": user(row["prompt"]), "tree_id": row["prompt"]} for row in rows]
    config = load_recipe("reward_models/oasst_reward.yaml", RewardConfig, max_length=None)
    assert RewardTrainer(dataset=rows, config=config).step()["grad_norm"] > 0

"""Properties of packs and micro-batches, on prompts that often share a start."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rlhf_reinforce.engine.attention.packing import TokenGroup, micro_batches, pack, padded_batches

sequences = st.lists(st.integers(0, 1), min_size=1, max_size=6)
prompts = st.builds(lambda start, rest: [7] * start + rest, st.sampled_from([0, 5, 9]), sequences)
families = st.lists(st.builds(TokenGroup, prompts, st.lists(sequences, min_size=1, max_size=4)), min_size=1, max_size=5)
budgets = st.integers(1, 60)


def pairs(families):
    return [(prompt, completion) for prompt, completions in families for completion in completions]


@given(families)
def test_each_token_is_predicted_from_exactly_its_own_past(families):
    packed = pack(families)
    tokens, positions, reach = packed.tokens.tolist(), packed.positions.tolist(), packed.reach.tolist()
    pasts = [prompt + completion[:t] for prompt, completion in pairs(families) for t in range(len(completion))]
    for i, past in zip(packed.predictors.tolist(), pasts, strict=True):
        seen = [j for j in range(i + 1) if i < reach[j]]
        assert [(positions[j], tokens[j]) for j in seen] == list(enumerate(past))


@given(families)
def test_a_pack_holds_each_prompt_at_most_once_and_no_padding(families):
    most = sum(len(prompt) + sum(map(len, completions)) for prompt, completions in families)
    assert len(pack(families).tokens) <= most


@settings(max_examples=150)
@given(families, budgets)
def test_micro_batches_keep_every_completion_in_order_within_the_budget(families, budget):
    batches = micro_batches(families, budget)
    assert [pair for batch in batches for pair in pairs(batch)] == pairs(families)
    assert all(len(pack(batch).tokens) <= budget or len(pairs(batch)) == 1 for batch in batches)


@given(families, budgets)
def test_padded_batches_do_too(families, budget):
    batches = [pairs(batch) for batch in padded_batches(families, budget)]
    assert sum(batches, []) == pairs(families)
    assert all(len(rows) * max(len(p + c) for p, c in rows) <= budget or len(rows) == 1 for rows in batches)


@given(families)
def test_an_ample_budget_gives_one_batch(families):
    assert micro_batches(families, 1000) == [families]


def test_a_family_is_not_split_to_fill_the_end_of_a_batch():
    families = [TokenGroup([n] * 10, [[m] * 11 for m in range(5)]) for n in range(3)]  # 60 tokens each
    assert micro_batches(families, 95) == [[family] for family in families]

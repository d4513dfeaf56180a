import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention

from rljob_trainer.generation.decoding import assign_slots
from rljob_trainer.model import attention
from rljob_trainer.model.packing import build_tree, deal
from rljob_trainer.types import Route

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)


@given(SEQUENCES)
def test_a_tree_has_each_prefix_once_and_a_node_sees_only_its_own(sequences):
    tree = build_tree(sequences)
    assert len(tree.tokens) == len({tuple(ids[: at + 1]) for ids in sequences for at in range(len(ids))})
    for ids, nodes in zip(sequences, tree.nodes, strict=True):
        for at, node in enumerate(nodes):
            assert [tree.tokens[j] for j in range(node + 1) if node < tree.ends[j]] == ids[: at + 1]
            assert tree.positions[node] == at


@given(SEQUENCES, st.integers(1, 30), st.integers(1, 4), st.booleans())
def test_every_unit_is_dealt_once_within_the_budget(sequences, budget, ranks, shared):
    dealt = deal([(Route(ids),) for ids in sequences], budget, ranks, shared=shared)
    batches = [[sequences[at] for at in batch] for rank in dealt for batch in rank]
    assert len(dealt) == ranks
    assert len({len(rank) for rank in dealt}) == 1
    assert sorted(ids for batch in batches for ids in batch) == sorted(sequences)
    for batch in (batch for batch in batches if len(batch) > 1):
        assert (len(build_tree(batch).tokens) if shared else len(batch) * max(map(len, batch))) <= budget


def test_ranks_get_even_shares():
    dealt = deal([(Route([at] * 10),) for at in range(12)], 100, 2, shared=True)
    assert [[len(batch) for batch in rank] for rank in dealt] == [[6], [6]]


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12))
def test_rows_fill_the_first_slots_and_keep_their_own_where_they_can(parents):
    slots = assign_slots(parents)
    assert sorted(slots) == list(range(len(parents)))
    assert {p for p, slot in zip(parents, slots, strict=True) if p == slot} == {p for p in parents if p < len(parents)}


def test_both_kinds_of_block_attention_equal_a_dense_mask(monkeypatch):
    """FlexAttention has no backward pass on the CPU, so its gradient is left to the GPU tests."""
    tree = build_tree([[0] * 150 + [branch] * length for branch, length in ((1, 200), (2, 3), (3, 90))] + [[4] * 140])
    nodes, ends = torch.arange(len(tree.ends)), torch.tensor(tree.ends)
    visible = (nodes <= nodes[:, None]) & (nodes[:, None] < ends)
    query, key, value = (torch.randn(1, heads, len(nodes), 16) for heads in (4, 2, 2))
    dense = torch.nn.functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
    blocks = []

    def uncompiled(*tensors, block_mask, **options):
        blocks.append(block_mask.to_dense()[0, 0].bool())
        return flex_attention(*tensors, block_mask=block_mask, **options)

    monkeypatch.setattr(attention, "_compiled_flex", lambda: uncompiled)
    for attend in (attention.blockwise_attention(tree), attention.flex_tree_attention(tree, torch.device("cpu"))):
        torch.testing.assert_close(attend(0, query, key, value, None), dense)
    padded = torch.nn.functional.pad(visible, (0, -len(nodes) % 128) * 2)
    assert torch.equal(blocks[0], padded.view(5, 128, 5, 128).any(3).any(1))

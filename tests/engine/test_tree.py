import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from drillyard.engine.tree import Span, TokenTree, deal, plan_blocks, plan_segments

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=10)


def grow(sequences):
    tree, spans, ancestors = TokenTree(), [], {}
    for tokens in sequences:
        path = []
        if count := tree.extend(path, tokens):
            spans.append(Span(path=np.array(path), count=count))
        ancestors |= {node: path[: depth + 1] for depth, node in enumerate(path)}
    return tree, spans, ancestors


@given(SEQUENCES)
def test_there_is_a_node_for_each_distinct_prefix(sequences):
    tree, _, ancestors = grow(sequences)
    prefixes = {tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}
    assert sorted(tuple(tree.tokens[node] for node in path) for path in ancestors.values()) == sorted(prefixes)
    assert tree.positions == [len(ancestors[node]) - 1 for node in range(len(tree))]


@given(SEQUENCES, st.integers(1, 20), st.sampled_from([0, 50, 10**6]))
def test_each_node_sees_its_ancestors_and_nothing_else(sequences, most_queries, call_cost):
    tree, spans, ancestors = grow(sequences)
    blocks = plan_blocks(spans, most_queries=most_queries, call_cost=call_cost)
    seen = [{k: d for k, d in zip(b.keys, row, strict=True) if d >= 0} for b in blocks for row in b.distance]
    assert seen == [{k: d for d, k in enumerate(reversed(ancestors[node]))} for node in range(len(tree))]
    assert all(len(block.distance) <= most_queries for block in blocks)


def test_attention_grows_with_the_tree_and_not_with_its_square():
    def pairs(branches):
        _, spans, _ = grow([[0] * 100 + [branch] * 60 for branch in range(1, branches + 1)])
        return sum(block.distance.size for block in plan_blocks(spans, most_queries=192, call_cost=2000))

    assert pairs(200) <= 11 * pairs(20)


@given(SEQUENCES, st.integers(1, 6))
def test_segments_show_each_node_its_ancestors_from_the_root_down(sequences, hands):
    tree, spans, ancestors = grow(sequences)
    seen = []
    for own in deal(spans, hands):
        plan = plan_segments(own)
        for query, position in enumerate(plan.positions):
            chains = [(key, count, at) for key, count, at, first, end in plan.table if first <= query < end]
            seen.append([plan.keys[key + i] for key, count, at in chains for i in range(count) if at + i <= position])
    assert seen == [ancestors[node] for node in range(len(tree))]


@given(SEQUENCES)
def test_segments_of_sorted_sequences_list_each_key_once(sequences):
    tree, spans, _ = grow(sorted(sequences))
    assert sorted(plan_segments(spans).keys) == list(range(len(tree)))


def test_pruned_nodes_numbers_are_used_again_and_the_rest_stay():
    tree, _, _ = grow([[1, 2, 3], [1, 4, 5]])
    tree.prune({0, 3, 4})
    tree.follow(kept := [], [1, 4, 5])
    assert kept == [0, 3, 4] and tree.extend(path := [], [1, 2, 6, 7]) == 3 and path == [0, 1, 2, 5]

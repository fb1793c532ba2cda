import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from lampwork.report.layout import Edge, lay_out


@st.composite
def graphs(draw, cyclic):
    sizes = draw(st.lists(st.tuples(st.integers(10, 300), st.integers(10, 100)), min_size=1, max_size=14))
    boxes = st.integers(0, len(sizes) - 1)
    pairs = draw(st.sets(st.tuples(boxes, boxes), max_size=25))
    return sizes, [Edge(*pair) for pair in pairs if pair[0] < pair[1] or (cyclic and pair[0] > pair[1])]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.booleans().flatmap(graphs))
def test_boxes_stay_apart_and_edges_go_around_them(graph):
    sizes, edges = graph
    layout = lay_out(sizes, edges, gap=20)
    boxes = [(x, y, x + width, y + height) for (x, y), (width, height) in zip(layout.corners, sizes)]
    for a, b in itertools.combinations(boxes, 2):
        assert a[2] < b[0] or b[2] < a[0] or a[3] < b[1] or b[3] < a[1]
    for left, top, right, bottom in boxes:
        assert min(left, top) > -1e-6 and right < layout.width + 1e-6 and bottom < layout.height + 1e-6
    for edge, route in zip(edges, layout.routes, strict=True):
        assert route[0][1] == boxes[edge.source][3] and route[-1][1] == boxes[edge.target][1]
        for x, y in route[2:-1]:
            assert not any(left <= x <= right and top <= y <= bottom for left, top, right, bottom in boxes)
    if all(edge.source < edge.target for edge in edges):
        assert all(boxes[edge.source][3] < boxes[edge.target][1] for edge in edges)


def test_a_crossing_that_can_be_undone_is():
    layout = lay_out([(50, 20)] * 4, [Edge(0, 3), Edge(1, 2)], gap=20)
    assert all(abs(route[0][0] - route[-1][0]) < 1e-6 for route in layout.routes)


def test_long_edges_of_a_deep_graph_are_not_routed_through_every_layer():
    count = 2000
    edges = [Edge(at, at + 1) for at in range(count - 1)] + [Edge(at, count - 1 - at) for at in range(count // 2 - 1)]
    assert sum(map(len, lay_out([(50, 20)] * count, edges, gap=20).routes)) < 10 * count

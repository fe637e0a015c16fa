import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

import bayesband as bb


def test_labels_go_in_and_come_out():
    edges = [("home", 7), (7, (1, 2)), ("home", 7), ("7", "7")]
    graph = bb.Graph(edges, nodes=["alone"])
    assert (graph.num_nodes, graph.num_edges) == (5, 4)
    assert graph.endpoints([3, 1, -1]) == [edges[3], edges[1]]
    assert graph.edge_ids([(7, (1, 2)), ("home", 7)]).tolist() == [1, 0]
    with pytest.raises(KeyError, match="no edge from 7 to 'home'"):
        graph.edge_ids([(7, "home")])
    with pytest.raises(KeyError, match="no node 'work'"):
        bb.ShortestPath(graph, "home", "work")
    with pytest.raises(IndexError, match="arm 4"):
        graph.endpoints([4])


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor, pd.DataFrame, iter])
def test_edges_may_be_any_table(wrap):
    graph = bb.Graph(wrap([[30, 10], [10, 20]]))
    assert graph.nodes == (10, 20, 30)
    assert bb.ShortestPath(graph, np.int64(30), torch.tensor(20))([1, 1]).tolist() == [0, 1]


def test_undirected_edges_become_one_arm_each_way():
    graph = bb.Graph([("a", "b"), ("c", "c")], directed=False, edge_data={"km": [3, 5]})
    assert graph.edge_ids([("b", "a")]).tolist() == [0]
    both = graph.to_directed()
    assert both.endpoints([0, 1, 2]) == [("a", "b"), ("c", "c"), ("b", "a")]
    assert both.edge_data["km"].tolist() == [3, 5, 3]


def test_from_networkx_keeps_nodes_parallel_edges_and_numbers():
    network = nx.MultiGraph([(0, 1, {"w": 1, "name": "x"}), (0, 1, {"w": 2.5, "name": "y"})])
    network.add_node(9)
    graph = bb.Graph.from_networkx(network)
    assert (graph.directed, graph.num_nodes, list(graph.edge_data)) == (False, 3, ["w"])
    assert graph.edge_data["w"].tolist() == [1, 2.5]


def test_from_networkx_names_what_some_edges_lack():
    network = nx.Graph([(0, 1, {"km": 4}), (1, 2, {"km": 5, "weight": 2})])
    with pytest.raises(ValueError, match=r"1 of 2 edges .* 'weight'; the first is \(0, 1\)"):
        bb.Graph.from_networkx(network)
    graph = bb.Graph.from_networkx(network, attributes=["km"]).to_directed()
    assert graph.edge_data["km"].tolist() == [4, 5, 4, 5]
    with pytest.raises(KeyError, match="1 of 2 edges"):
        graph.edge_data["weight"]


@pytest.mark.parametrize(
    ("edges", "cause"),
    [([], "one edge"), ([(1, 2, 3)], "pair"), ([(1, None)], "missing"), ([([1], 2)], "hashable")],
)
def test_bad_edges(edges, cause):
    with pytest.raises(ValueError, match=cause):
        bb.Graph(edges)

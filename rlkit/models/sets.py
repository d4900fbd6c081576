"""Encoders of sets and graphs. Neither the order of the items nor any padding affects their outputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlkit.models.layers import Mlp, in_float32, linear, orthogonal, require_room_for

HEAD_SIZE = 16
"""The width of one head of attention."""
# Low enough to vanish in a softmax, yet finite, so that an empty set gives no NaN.
_ABSENT_SCORE = -1e9
# Each residual branch starts this small, so that a deep encoder at first acts like a shallow one.
_BRANCH_GAIN = 0.3


class SetLayers(NamedTuple):
    """The agent's settings `embedding_size`, `attention` and `message_passing`."""

    width: int = 64
    attention: int = 0
    message_passing: int = 0


class Candidates(NamedTuple):
    embedded: Tensor
    """[N, n, width]."""
    present: Tensor | None
    """[N, n]: false for padding, if they are a padded set."""


class SetEncoder(nn.Module):
    """Embeds each item with shared weights, lets the items inform each other, and pools them.

    `n_edge_features` is None unless the items are a graph's nodes.
    """

    def __init__(self, n_features: int, layers: SetLayers, n_edge_features: int | None = None) -> None:
        super().__init__()
        width = self.width = layers.width
        self.n_pooled = 2 * width + 1
        rounds = 0 if n_edge_features is None else layers.message_passing
        require_room_for({"attention and message passing": 8 * width**2 * (layers.attention + rounds)})
        self.embed = Mlp(n_features, [], [width, width], "relu", gain=1.0)
        self.messages = nn.ModuleList(MessagePassing(width, n_edge_features or 0) for _ in range(rounds))
        self.attention = nn.ModuleList(Attention(width) for _ in range(layers.attention))

    def forward(
        self, features: Tensor, present: Tensor | None, edges: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Returns the embeddings [N, n, width], and their mean, maximum and log count [N, n_pooled].

        `features` is [N, n, F], and `present` [N, n] is false for padding. `edges` are `PaddedEdges`.
        """
        mask = torch.ones_like(features[..., :1]).bool() if present is None else present[..., None]
        # Padding may hold any values, so it is zeroed before it can overflow.
        items = self.embed(torch.where(mask, features, 0), None)
        if edges is not None and self.messages:
            routes = Routes.of(edges, items.shape[1])
            for layer in self.messages:
                items = layer(items, routes)
        if self.attention:
            bias = (~mask).transpose(1, 2)[:, None] * _ABSENT_SCORE
            for layer in self.attention:
                items = layer(items, bias)
        embedded = items.relu() * mask
        count = mask.sum(1).clamp(min=1).float()
        return embedded, torch.cat([embedded.sum(1) / count, embedded.amax(1), count.log()], 1)


class Attention(nn.Module):
    """A transformer layer (Vaswani et al., 2017) without positions or normalisation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._heads = width // HEAD_SIZE
        self.project = orthogonal(nn.Linear(width, 3 * width), math.sqrt(3))
        self.merge = orthogonal(nn.Linear(width, width), _BRANCH_GAIN)
        self.widen = orthogonal(nn.Linear(width, 2 * width))
        self.narrow = orthogonal(nn.Linear(2 * width, width), _BRANCH_GAIN)

    def forward(self, items: Tensor, bias: Tensor) -> Tensor:
        """`bias` [N, 1, 1, n] is added to the scores, and hides the padding."""
        heads = _each(self.project, items).unflatten(2, (3 * self._heads, HEAD_SIZE)).transpose(1, 2)
        query, key, value = heads.chunk(3, 1)
        weights = (query * HEAD_SIZE**-0.5 @ key.transpose(2, 3) + bias).softmax(3)
        items = items + _each(self.merge, (weights @ value).transpose(1, 2).flatten(2))
        return items + _each(self.narrow, _each(self.widen, items).relu())


class Routes(NamedTuple):
    """Where the messages of a batch of graphs go. Each edge carries two, one in each direction.

    A node has a slot for each direction: number 2 * node + direction, with the nodes of all graphs counted
    together. Padding sends its messages to one extra slot after these, which nothing reads.
    """

    senders: Tensor
    receivers: Tensor
    """`senders` and `receivers` hold a slot for each message."""
    counts: Tensor
    """[slots, 1]: the number of messages that each slot receives."""
    edge_features: Tensor

    @classmethod
    def of(cls, edges: Tensor, n_nodes: int) -> "Routes":
        """`edges` are `PaddedEdges` [N, m, 3 + E], between up to `n_nodes` nodes in each graph."""
        n_slots, direction = 2 * edges.shape[0] * n_nodes, torch.arange(2, device=edges.device)
        first_node = torch.arange(edges.shape[0], device=edges.device)[:, None, None] * n_nodes
        ends = edges[..., 1:3].long() + first_node
        senders = 2 * ends + direction
        receivers = 2 * torch.cat([ends[..., 1:], ends[..., :1]], 2) + direction
        receivers = torch.where(edges[..., :1] != 0, receivers, n_slots).flatten()
        counts = _summed(edges.new_ones((receivers.shape[0], 1)), receivers, n_slots)
        return cls(senders.flatten(), receivers, counts, edges[..., 3:].flatten(0, 1))


class MessagePassing(nn.Module):
    """Sends a message each way along every edge, with weights of its own for each direction.

    A node takes the mean of its messages, and the logarithm of their number. A sum would grow with the graph.
    """

    def __init__(self, width: int, n_edge_features: int) -> None:
        super().__init__()
        # A message is linear in its sender and its edge. Most graphs have fewer nodes than edges, so the
        # sender's term is worked out once for each node.
        self.send = orthogonal(nn.Linear(width, 2 * width), 2.0)
        self.edge = orthogonal(nn.Linear(n_edge_features, 2 * width)) if n_edge_features else None
        self.widen = orthogonal(nn.Linear(3 * width + 2, width))
        self.narrow = orthogonal(nn.Linear(width, width), _BRANCH_GAIN)

    def forward(self, nodes: Tensor, routes: Routes) -> Tensor:
        flat_nodes, width, counts = nodes.flatten(0, 1), nodes.shape[2], routes.counts
        sent = linear(self.send, flat_nodes)
        if self.edge is None:
            messages = sent.relu().reshape(-1, width).index_select(0, routes.senders)
        else:
            from_edges = linear(self.edge, routes.edge_features).reshape(-1, width)
            messages = (sent.reshape(-1, width).index_select(0, routes.senders) + from_edges).relu()
        means = _summed(messages.float(), routes.receivers, counts.shape[0]) / counts.clamp(min=1)
        inputs = flat_nodes, means.reshape(-1, 2 * width), (counts + 1).log().reshape(-1, 2)
        update = linear(self.narrow, linear(self.widen, torch.cat(inputs, 1)).relu())
        return nodes + update.reshape(nodes.shape)


class CandidateScorer(nn.Module):
    """Computes each candidate's logit as the dot product of its key and a query from the policy MLP.

    A query added to the keys instead could cancel in the softmax, and the policy would then ignore it.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.key = width, orthogonal(nn.Linear(width, width))

    def forward(self, candidates: Candidates, query: Tensor) -> Tensor:
        """Padding is not picked while any item is legal, even if the env's mask allows it."""
        keys, present = in_float32(self.key, candidates.embedded).relu(), candidates.present
        logits = (keys * query[:, None]).sum(2) / math.sqrt(self.width)
        return logits if present is None else torch.where(present, logits, _ABSENT_SCORE)


def _each(layer: nn.Linear, items: Tensor) -> Tensor:
    """Applies `layer` to items [N, n, F] as one matrix, which the fast paths need."""
    return linear(layer, items.flatten(0, 1)).reshape(items.shape[0], items.shape[1], layer.out_features)


def _summed(messages: Tensor, receivers: Tensor, n_slots: int) -> Tensor:
    """Not by `index_add`, which is exported as an operation whose threads race in onnxruntime."""
    empty = messages.new_zeros((n_slots + 1, messages.shape[1]))
    return empty.scatter_add(0, receivers[:, None].expand_as(messages), messages)[:-1]

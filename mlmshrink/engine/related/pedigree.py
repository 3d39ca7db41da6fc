"""The additive relationship of a pedigree, without any matrix of animals × animals.

An animal's effect is the mean of its parents' plus an independent Mendelian sampling term. So
T⁻¹ = D^-½(I - P), where P has a half for each known parent and D has those terms' variances.
"""

from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from mlmshrink.arrays import Floats, Ints
from mlmshrink.engine.jit import kernel
from mlmshrink.engine.related.relation import Relation


class Ancestry(Relation):
    """``parents`` is 2 × animals, with -1 for an unknown one. In ``order``, parents come first.

    Attributes
    ----------
    sampling
        The variances of the Mendelian sampling terms.
    """

    def __init__(self, parents: Ints, order: Ints, inbreeding: Floats) -> None:
        self.parents, self.order, self.inbreeding = parents, order, inbreeding
        self.variances = 1 + inbreeding
        self.sampling = 1 - np.append(self.variances, 0)[parents].sum(axis=0) / 4
        # Some fifty generations of selfing leave nothing but rounding error.
        self.sampling = np.maximum(self.sampling, 1e-10)

    @classmethod
    def of(cls, parents: Ints, order: Ints) -> "Ancestry":
        """Work out the inbreeding."""
        count = len(order)
        place = np.empty(count + 1, int)
        place[order], place[-1] = np.arange(count), -1
        # Any parent will do as the sire, and the one with more offspring saves passes.
        pairs = place[parents[:, order]]
        sizes = np.bincount(pairs.ravel() + 1)[pairs + 1]
        pairs = np.ascontiguousarray(np.where(sizes[0] >= sizes[1], pairs, pairs[::-1]))
        bred = np.flatnonzero((pairs >= 0).all(axis=0))
        bred = bred[np.argsort(pairs[0, bred], kind="stable")]
        inbreeding, work = np.zeros(count), np.zeros((3, count + 1), int)
        _inbreeding(pairs, bred, inbreeding, work, np.zeros(count + 1))
        return cls(parents, order, inbreeding[place[:-1]])

    @cached_property
    def whitener(self) -> sparse.csr_array:
        """T⁻¹."""
        count = len(self.order)
        side, animals = np.nonzero(self.parents >= 0)
        places = animals, self.parents[side, animals]
        halves = sparse.csr_array((np.full(len(animals), 0.5), places), shape=(count, count))
        return sparse.diags_array(self.sampling**-0.5) @ (sparse.eye_array(count) - halves).tocsr()

    def to_levels(self, vectors: Floats) -> Floats:
        """Pass effects down the generations."""
        result = np.ascontiguousarray(vectors * np.sqrt(self.sampling))
        _inherit(self.parents, self.order, result, False)
        return result

    def from_levels(self, vectors: Floats) -> Floats:
        """Pass sums up the generations."""
        result = np.array(vectors, float, order="C")
        _inherit(self.parents, self.order, result, True)
        return np.asarray(result * np.sqrt(self.sampling))

    def level_scores(self, vectors: Floats) -> Floats:
        """T⁻ᵀ times each vector."""
        return np.asarray(vectors @ self.whitener)

    def arrays(self) -> dict[str, Any]:
        """The arguments that make it again."""
        return {"parents": self.parents, "order": self.order, "inbreeding": self.inbreeding}


def parents_first(parents: Ints) -> Ints:
    """The animals in an order with parents first, without those in a loop or below one."""
    count = parents.shape[1]
    side, animals = np.nonzero(parents >= 0)
    children = sparse.csr_array((np.ones(len(side), int), (parents[side, animals], animals)),
                                shape=(count, count))  # fmt: skip
    waiting = (parents >= 0).sum(axis=0)
    generations = [np.flatnonzero(waiting == 0)]
    while len(generations[-1]):
        born = children[generations[-1]]
        np.subtract.at(waiting, born.indices, born.data)
        generations.append(np.unique(born.indices[waiting[born.indices] == 0]))
    return np.concatenate(generations).astype(int)


@kernel(vectorised=False)
def _inherit(parents: Ints, order: Ints, vectors: Floats, upwards: bool) -> None:
    for number in range(len(vectors)):
        vector = vectors[number]
        for step in range(len(order)):
            animal = order[len(order) - 1 - step if upwards else step]
            for side in range(2):
                parent = parents[side, animal]
                if parent >= 0 and upwards:
                    vector[parent] += 0.5 * vector[animal]
                elif parent >= 0:
                    vector[animal] += 0.5 * vector[parent]


@kernel(vectorised=False)
def _inbreeding(parents: Ints, bred: Ints, inbreeding: Floats, work: Ints, x: Floats) -> None:
    """Half of the relationship of each animal's parents, by one column of K for each sire.

    That column is needed only among the ancestors of the sire and of its mates (Colleau 2002).
    Animals are numbered with parents first, and ``bred`` lists those with two parents by sire.
    An unknown parent's -1 picks the spare last entry of ``x``.
    """
    seen, stack, listed = work[0], work[1], work[2]
    first = 0
    while first < len(bred):
        sire, last, count, own = parents[0, bred[first]], first, 0, 0
        while last < len(bred) and parents[0, bred[last]] == sire:
            last += 1
        # Depth first, so that parents are listed before their offspring and the sire's own first.
        for root in range(first - 1, last):
            stack[0] = sire if root < first else parents[1, bred[root]]
            depth = 0 if seen[stack[0]] == last else 1
            while depth:
                animal, found = stack[depth - 1], False
                for side in range(2):
                    parent = parents[side, animal]
                    if not found and parent >= 0 and seen[parent] != last:
                        stack[depth], found = parent, True
                if found:
                    depth += 1
                else:
                    seen[animal], listed[count], x[animal] = last, animal, 0.0
                    depth, count = depth - 1, count + 1
            own = count if root < first else own
        x[sire] = 1.0
        for place in range(own - 1, -1, -1):
            animal, variance = listed[place], 1.0
            for side in range(2):
                parent = parents[side, animal]
                if parent >= 0:
                    x[parent] += 0.5 * x[animal]
                    variance -= 0.25 * (1 + inbreeding[parent])
            x[animal] *= variance
        for place in range(count):
            animal = listed[place]
            x[animal] += 0.5 * (x[parents[0, animal]] + x[parents[1, animal]])
        for place in range(first, last):
            inbreeding[bred[place]] = 0.5 * x[parents[1, bred[place]]]
        first = last

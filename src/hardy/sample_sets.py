"""Sets of samples that stay small and quick to save, even with millions of members."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field

_INDEX = re.compile(r"0|[1-9][0-9]{0,17}")
_INDEX_LIMIT = 10**18


@dataclass
class SampleSet:
    """Samples of one loader, by label. An integer index is a member if its label is."""

    indices: "array[int]" = field(default_factory=lambda: array("q"))
    """Sorted. They take 8 bytes each, where a set of labels takes over 100."""
    other_labels: set[str] = field(default_factory=set)

    def __len__(self) -> int:
        return len(self.indices) + len(self.other_labels)

    def __contains__(self, label: object) -> bool:
        if type(label) is int and 0 <= label < _INDEX_LIMIT:
            place = bisect_left(self.indices, label)
            return place < len(self.indices) and self.indices[place] == label
        return int(text) in self if _INDEX.fullmatch(text := str(label)) else text in self.other_labels

    def update(self, labels: Iterable[str]) -> None:
        for label in sorted(labels, key=lambda text: (len(text), text)):  # Appending moves nothing.
            if not _INDEX.fullmatch(label):
                self.other_labels.add(label)
            elif (index := int(label)) not in self:
                self.indices.insert(bisect_left(self.indices, index), index)

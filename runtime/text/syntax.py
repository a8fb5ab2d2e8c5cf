"""The parser that the chat layer derives for a reply, and the tree that it is made of."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from .chat_template import ChatTemplate, Json

# The chat layer's tags.
REASONING, CONTENT, TOOL_NAME = "reasoning", "content", "tool-name"


class Node(NamedTuple):
    """Part of a parsing expression grammar. csrc/chat.hpp has the kinds."""

    kind: str
    children: list[int]
    text: str
    least: int
    most: int

    def is_tag(self, *tags: str) -> bool:
        """Whether it is one of those."""
        return self.kind == "tag" and self.text in tags


class Span(NamedTuple):
    """A tagged part of a reply, in characters."""

    tag: str
    start: int
    end: int


@dataclass(frozen=True)
class Parsed:
    """Each call is a name, and arguments in JSON that may be unfinished."""

    spans: list[Span]
    calls: list[tuple[str, str]]


class Parser:
    """It reads what follows `prefix`, the end of the prompt that `request` gives."""

    def __init__(self, template: ChatTemplate, request: Json) -> None:
        self.template, self.request = template, request
        self.described = template.describe(request)
        self.prefix: str = self.described["generation_prompt"]
        self.nodes = [Node(*node) for node in self.described["nodes"]]
        self.root: int = self.described["root"]

    def parse(self, text: str, complete: bool = False) -> Parsed | None:
        """None if `text` does not have the expected form."""
        whole = self.prefix + text
        if (found := self.template.parse(self.request, whole, complete)) is None:
            return None
        wanted = [span for span in found["spans"] if span[0] in (REASONING, CONTENT, TOOL_NAME)]
        # The chat layer counts bytes.
        data, edges = whole.encode(), sorted({0}.union(*(span[1:] for span in wanted)))
        sizes = (len(data[start:end].decode(errors="ignore")) for start, end in pairwise(edges))
        place = dict(zip(edges, accumulate(sizes, initial=-len(self.prefix)), strict=True))
        spans = [Span(tag, max(place[a], 0), place[b]) for tag, a, b in wanted if place[b] >= 0]
        return Parsed(spans, [(name, arguments) for name, arguments in found["calls"]])

    @cached_property
    def literals(self) -> list[str]:
        """All the text that it looks for."""
        return [node.text for node in self.nodes if node.kind == "text"]

    @cached_property
    def delimiters(self) -> list[str]:
        """All that can end the reasoning or the content."""
        return self.delimiters_of(REASONING, CONTENT)

    def delimiters_of(self, *tags: str) -> list[str]:
        """All that can end a part with one of `tags`."""
        parts = [i for i, node in enumerate(self.nodes) if node.is_tag(*tags)]
        scans = [self.nodes[i] for part in parts for i in self.below(part)]
        ends = [child for node in scans if node.kind == "until" for child in node.children]
        return sorted({text for end in ends for text in self.texts(end)})

    @cached_property
    def rules(self) -> dict[str, int]:
        """Each rule's node, by its name."""
        return {node.text: i for i, node in enumerate(self.nodes) if node.kind == "rule"}

    def below(self, index: int, stop_at: Collection[str] = ()) -> Iterator[int]:
        """A node and all that it leads to, in order, but for what is under the tags `stop_at`."""
        seen, waiting = set(), [index]
        while waiting:
            if (index := waiting.pop()) not in seen:
                seen.add(index)
                yield index
                if not (node := self.nodes[index]).is_tag(*stop_at) and node.kind != "peek":
                    waiting += reversed(node.children)

    def tool_names(self, index: int) -> list[str]:
        """Those of the tools whose calls a node matches."""
        nodes = self.below(index, stop_at=("tool-args",))
        tags = (i for i in nodes if self.nodes[i].is_tag(TOOL_NAME))
        return sorted({name for tag in tags for name in self.texts(tag) if name})

    def forbids_blanks_after(self, index: int) -> bool:
        """Whether the last thing that a node does is to look ahead, for text with no blanks."""
        while (node := self.nodes[index]).children and node.kind not in ("until", "repeat", "peek"):
            index = node.children[-1]
        return node.kind == "peek" and self.nodes[node.children[0]].kind == "text"

    def texts(self, index: int) -> list[str]:
        """Each text that a node of literals matches. Any other part adds nothing."""
        node = self.nodes[index]
        if node.kind == "text":
            return [node.text]
        if node.kind == "choice":
            return [text for child in node.children for text in self.texts(child)]
        children = node.children if node.kind in ("sequence", "tag") else []
        return ["".join(parts) for parts in product(*map(self.texts, children))]

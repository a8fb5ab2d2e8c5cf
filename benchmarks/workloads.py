"""The prompts that the benchmarks answer."""

from dflash_gguf.runtime.measure.sample_prompts import PROMPTS, spread

_CODE = (
    """def summarise(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"]
        totals[name] = totals.get(name, 0) + order["price"] * order["count"]
    best = max(totals, key=totals.get)
    print("Best customer:", best, totals[best])
    return totals""",
    """class Stack:
    def __init__(self):
        self.items = []

    def push(self, item):
        self.items.append(item)

    def pop(self):
        if not self.items:
            raise IndexError("the stack is empty")
        return self.items.pop()

    def size(self):
        return len(self.items)""",
    """function renderList(entries, parent) {
  var list = document.createElement("ul");
  for (var i = 0; i < entries.length; i++) {
    var row = document.createElement("li");
    row.textContent = entries[i].title + " (" + entries[i].year + ")";
    list.appendChild(row);
  }
  parent.appendChild(list);
  return list;
}""",
)
_EDITS = (
    ("Rename `totals` to `revenue`", "Add type hints"),
    ("Rename `items` to `values`", "Add a `peek` method"),
    ("Use `let` and `const` instead of `var`", "Rename `entries` to `films`"),
)

WORKLOADS = {
    "mixed": [prompt for _, prompt in spread(24)],
    "prose": [*PROMPTS["explanation"], *PROMPTS["advice"], *PROMPTS["writing"]],
    "edits": [
        f"{edit}, and give the whole code again.\n\n```\n{code}\n```"
        for code, edits in zip(_CODE, _EDITS, strict=True)
        for edit in edits
    ],
}

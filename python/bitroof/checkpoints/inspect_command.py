"""`bitroof inspect`."""

from __future__ import annotations

import collections

from bitroof.checkpoints.detect import detect
from bitroof.checkpoints.listing import cell, natural_order, print_rows, shape_text, size_text
from bitroof.checkpoints.source import VERSION_KEY, Source


def run_inspect(path: str, list_tensors: bool) -> None:
    source = Source.open(path, stream=True)
    contents = detect(source)
    items = [
        (name, layer.label, sum(source.entries[key].nbytes for key in layer.keys))
        for name, layer in contents.layers.items()
    ]
    items += [(name, f"unquantized {e.dtype}", e.nbytes) for name, e in contents.plain.items()]
    sizes = collections.defaultdict(list)
    for _, label, nbytes in items:
        sizes[label].append(nbytes)

    shards = f" and {len(source.files) - 1} more shards" if source.files[1:] else ""
    total = size_text(sum(file.stat().st_size for file in source.files))
    version = source.metadata.get(VERSION_KEY)
    origin = f", bitroof format version {version}" if version else ""
    print(cell(f"{source.files[0]}{shards}: {total}{origin}"), end="\n\n")
    if list_tensors:
        rows = [
            (
                cell(name),
                cell(label),
                shape_text(e) if (e := contents.plain.get(name)) else "",
                size_text(n),
            )
            for name, label, n in sorted(items, key=lambda item: natural_order(item[0]))
        ]
        print_rows(("tensor", "format", "shape", "size"), rows)
        print()
    ranked = sorted(sizes.items(), key=lambda pair: -sum(pair[1]))
    summary = [(cell(label), str(len(each)), size_text(sum(each))) for label, each in ranked]
    print_rows(("format", "tensors", "size"), summary)

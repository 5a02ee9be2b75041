"""Draws the pooling times on common shapes."""

import matplotlib.pyplot as plt

CONTENDERS = {
    "flax": ("Flax", "s"),
    "torch": ("PyTorch", "^"),
    "tilepool": ("tilepool", "o"),
    "limit": ("memory limit", "|"),
}


def draw(rows, path):
    figure, panels = plt.subplots(
        1, 2, figsize=(9, 3), sharex=True, sharey=True, layout="constrained"
    )
    for axes, last in zip(panels, (True, False), strict=True):
        shown = [
            row
            for row in rows
            if (row["kind"], row["backward"], row["last"]) == ("max", True, last)
        ]
        for name, (label, marker) in CONTENDERS.items():
            timed = [row for row in shown if name in row]
            axes.semilogx(
                [row[name] for row in timed],
                [row["case"] for row in timed],
                marker,
                label=label,
                markersize=8,
            )
        axes.set(
            title=f"Channels {'last' if last else 'first'}",
            xlabel="max pool, forward and backward (ms)",
        )
        axes.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=100)

"""Compare an audit's checks with CHAIR's labels, on the objects that both know.

Usage: python bench/audit_agreement.py AUDIT_DIRECTORY ANNOTATIONS [--vocabulary FILE]
"""

import argparse
from collections import Counter
from pathlib import Path

from acd.benchmark.bootstrap import ImageCounts, ResampledTotals, ResampledValues, compute_percentage
from acd.benchmark.chair import Chair
from acd.datasets.images import normalize_image_id
from acd.text.objects import find_object_mentions
from acd.utils.io import read_rows


def count_agreement(
    chair: Chair, image_name: str, caption: str, answers: dict[tuple[str, str], bool | None]
) -> Counter[str]:
    """Count the distinct COCO objects of `caption`. One is doubted if the checker denied all of its names."""
    mentions = find_object_mentions(caption)
    names_by_object: dict[str, set[str]] = {}
    for object_name, start, end in chair.vocabulary.find_mention_spans(caption):
        names = names_by_object.setdefault(object_name, set())
        names.update(mention.name for mention in mentions if mention.start < end and start < mention.end)
    counts = Counter(objects=len(names_by_object))
    for object_name, names in names_by_object.items():
        if names:
            label = "present" if object_name in chair.objects[normalize_image_id(image_name)] else "absent"
            counts[label] += 1
            counts[f"doubted {label}"] += all(answers[image_name, name] is False for name in names)
    return counts


def compute_metrics(totals: ResampledTotals) -> dict[str, ResampledValues]:
    extracted = totals["present"] + totals["absent"]
    agreeing = totals["doubted absent"] + totals["present"] - totals["doubted present"]
    return {
        "objects": totals["objects"],
        "extracted, %": compute_percentage(extracted, totals["objects"]),
        "agreement, %": compute_percentage(agreeing, extracted),
        "absent objects doubted, %": compute_percentage(totals["doubted absent"], totals["absent"]),
        "present objects doubted, %": compute_percentage(totals["doubted present"], totals["present"]),
        "absent by the labels, %": compute_percentage(totals["absent"], extracted),
        "doubted by the checker, %": compute_percentage(
            totals["doubted absent"] + totals["doubted present"], extracted
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audit", type=Path)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--vocabulary", type=Path)
    arguments = parser.parse_args()
    chair = Chair(arguments.annotations, arguments.vocabulary)
    checks = [row.fields for row in read_rows(arguments.audit / "checks.jsonl")]
    answers = {(check["image"], check["object"]): check["is_present"] for check in checks}
    for path in sorted(arguments.audit.glob("captions/*/captions.jsonl")):
        rows = [row.fields for row in read_rows(path)]
        counts = {row["image"]: count_agreement(chair, row["image"], row["caption"], answers) for row in rows}
        print(path.parent)
        for name, estimate in ImageCounts(counts, compute_metrics).compute_estimates().items():
            print("  {}: {:.1f} [{:.1f}, {:.1f}]".format(name, *estimate))


if __name__ == "__main__":
    main()

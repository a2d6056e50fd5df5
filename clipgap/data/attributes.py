"""Selecting a dataset's images by their attributes, such as BDD100K's `timeofday`."""

from collections import Counter, defaultdict

from clipgap.data.formats.file_index import DatasetIndex, ImageRecord
from clipgap.errors import UserError, format_names
from clipgap.utils.strings import normalize_name


def count_attributes(dataset: DatasetIndex) -> dict[str, Counter[str]]:
    """Return the number of images with each value of each attribute."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for record in dataset.records:
        for key, value in (record.attributes or {}).items():
            counts[key][value] += 1
    return dict(counts)


def filter_records(dataset: DatasetIndex, where: str) -> list[ImageRecord]:
    """Return the records that match `where`, as in `timeofday=night,weather=rainy,weather=snowy`.

    A record must have one of the listed values for each listed key.
    """
    if not where:
        return dataset.records
    counts, accepted_values = count_attributes(dataset), defaultdict(set)
    for condition in where.split(","):
        key, _, value = map(normalize_name, condition.partition("="))
        if value not in counts.get(key, ()):
            choices = [f"{k}={v}" for k in ([key] if key in counts else counts) for v in counts[k]]
            raise UserError(
                f"No image of {dataset.directory} has {condition}. Its attributes: "
                f"{format_names(choices, 30) or 'none'}."
            )
        accepted_values[key].add(value)
    records = [
        record
        for record in dataset.records
        if all((record.attributes or {}).get(k) in values for k, values in accepted_values.items())
    ]
    if not records:
        raise UserError(f"No image of {dataset.directory} has all of {where}.")
    return records

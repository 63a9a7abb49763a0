"""Decides which stored values are black and white: one range for each kind of number in a whole dataset."""

from dataclasses import dataclass, field

# By kind: "uint8", "uint12" and the like for a declared depth, "integer" for 16 bits and more, and "float".
# Bands of data have a range each, under "band 0", "band 1" and so on, beside their kind's.
Ranges = dict[str, tuple[float, float]]

EVERY_KIND = "all"  # the key of a range that the user set
PLAIN = "uint8"
BAND = "band "
# Three channels are no colours if one spans so many times another.
UNLIKE_COLOURS = 16
# Depths that cameras and scanners store in wider integers.
USUAL_BITS = (1, 8, 10, 12, 14, 16)
ROUNDING = 0.01  # how far filtering may have pushed floats past their range


def declared_range(kind: str) -> tuple[float, float]:
    if kind == "float" or kind.startswith(BAND):
        return 0, 1
    return 0, 2 ** (16 if kind == "integer" else int(kind.removeprefix("uint"))) - 1


def range_of(kind: str, ranges: Ranges | None) -> tuple[float, float]:
    ranges = ranges or {}
    low, high = ranges.get(EVERY_KIND) or ranges.get(kind) or declared_range(kind)
    return low, high


def band_ranges(ranges: Ranges | None) -> list[tuple[float, float]]:
    """Return each band's range in order, or nothing for grey and colour pictures."""
    count = sum(kind.startswith(BAND) for kind in ranges or {})
    return [range_of(f"{BAND}{band}", ranges) for band in range(count)]


def without_bands(ranges: Ranges) -> Ranges:
    return {kind: span for kind, span in ranges.items() if not kind.startswith(BAND)}


@dataclass
class Survey:
    """The lowest and highest value of each kind that has been seen."""

    seen: Ranges = field(default_factory=dict)

    def add(self, kind: str, low: float, high: float) -> None:
        before = self.seen.get(kind, (low, high))
        self.seen[kind] = min(low, before[0]), max(high, before[1])

    @property
    def is_unlike_colour(self) -> bool:
        """Whether deep channels differ so much in their spans that one range would lose some of them."""
        spans = [high - low for low, high in band_ranges(self.seen) if high > low]
        return bool(spans) and PLAIN not in self.seen and max(spans) > UNLIKE_COLOURS * min(spans)

    def ranges(self, as_bands: bool = False) -> Ranges:
        """Choose each kind's declared range, or the data's own where it fills little of that or does not fit."""
        seen = self.seen if as_bands else without_bands(self.seen)
        return {kind: _choose(kind, *extremes) for kind, extremes in sorted(seen.items())}


def _choose(kind: str, low: float, high: float) -> tuple[float, float]:
    if kind.startswith(BAND):
        return low, high if low < high else low + max(1, abs(low))
    if kind == PLAIN and high == 1:
        return 0, 1
    if kind.startswith("uint") or low == high == 0:
        return declared_range(kind)
    if kind == "integer":
        usual = [(0.0, 2.0**bits - 1) for bits in USUAL_BITS]
        fitting = [(bottom, top) for bottom, top in usual if bottom <= low and high <= top]
    else:
        fitting = [
            (bottom, top)
            for bottom, top in ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
            if bottom - ROUNDING * top <= low and high <= (1 + ROUNDING) * top and max(high, -low) >= top / 4
        ]
    if fitting:
        return fitting[0]
    return (low, high) if low < high else (min(low, 0), max(high, 0))


def describe_ranges(ranges: Ranges) -> str | None:
    """Put the ranges into words, or return None for ordinary 8-bit pictures."""
    if bands := band_ranges(ranges):
        return ", ".join(f"{low:g}..{high:g}" for low, high in bands) + ", band by band"
    named = {kind: f"{low:g}..{high:g}" for kind, (low, high) in ranges.items() if (kind, low, high) != (PLAIN, 0, 255)}
    return ", ".join(span if kind == EVERY_KIND else f"{span} ({kind})" for kind, span in named.items()) or None

"""The units that may follow a number, and how they convert."""

from fractions import Fraction
from typing import NamedTuple


class Unit(NamedTuple):
    dimension: str
    size: Fraction  # relative to the other units of its dimension


_SIZES = {
    "time": {
        "s|sec|second": "1", "min|minute": "60", "h|hr|hour": "3600", "day": "86400",
        "week": "604800",
    },
    "calendar": {"month": "1", "yr|year": "12"},
    "length": {
        "mm|millimeter|millimetre": "1", "cm|centimeter|centimetre": "10", "m|meter|metre": "1000",
        "km|kilometer|kilometre": "1e6", "in|inch|inches": "25.4", "ft|foot|feet": "304.8",
        "yd|yard": "914.4", "mi|mile": "1609344",
    },
    "mass": {"mg|milligram": "1", "g|gram": "1000", "kg|kilogram": "1e6"},
    "weight": {"oz|ounce": "1", "lb|pound": "16"},
    "volume": {"ml|milliliter|millilitre": "1", "l|liter|litre": "1000"},
    "money": {"cent": "1", "dollar": "100"},
}  # fmt: skip


def _by_name(table: dict[str, dict[str, str]]) -> dict[str, Unit]:
    return {
        name: Unit(dimension, Fraction(size))
        for dimension, sizes in table.items()
        for names, size in sizes.items()
        for name in names.split("|")
    }


UNITS = {
    name + plural: unit
    for name, unit in _by_name(_SIZES).items()
    for plural in (("", "s") if len(name) > 2 or name in ("hr", "yr", "lb") else ("",))
}
# These are known only in this case, which tells them from a product of variables, and mW from MW.
_SYMBOL_SIZES = {
    "length": {"nm": "1e-6", "μm": "1e-3"},
    "time": {"μs": "1e-6"},
    "mass": {"μg": "1e-3"},
    "speed": {"m/s": "3.6", "km/h|km/hr|kph": "1", "mph": "1.609344"},
    "frequency": {"Hz": "1", "kHz": "1e3", "MHz": "1e6", "GHz": "1e9"},
    "pressure": {"Pa": "1", "kPa": "1e3", "MPa": "1e6", "GPa": "1e9", "atm": "101325"},
    "energy": {"J": "1", "kJ": "1e3", "MJ": "1e6", "kWh": "3.6e6"},
    "electronvolts": {"eV": "1", "keV": "1e3", "MeV": "1e6", "GeV": "1e9"},
    "power": {"mW": "1e-3", "W": "1", "kW": "1e3", "MW": "1e6"},
    "force": {"N": "1", "kN": "1e3"},
    "voltage": {"mV": "1e-3", "V": "1", "kV": "1e3"},
    "current": {"mA": "1e-3", "A": "1"},
}
SYMBOLS = _by_name(_SYMBOL_SIZES)
DEGREE = Unit("angle", Fraction(1))
OTHER_UNITS = {"cal", "Nm", "μF", "μC", "mol", "rad", "rpm", "dB"}  # never converted
SCALES = {
    "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12,
    "万": 10**4, "萬": 10**4, "亿": 10**8, "億": 10**8, "만": 10**4, "억": 10**8,
}  # fmt: skip

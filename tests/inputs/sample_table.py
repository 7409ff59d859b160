"""A small table with integer, float, text and date columns."""

import datetime as dt

DATA = {
    "x": [0, 1, 2, 3, 4, 5],
    "y": [1.0, 2.0, 2.5, 4.0, 4.5, 7.0],
    "g": ["north", "south"] * 3,
    "day": [dt.date(2026, 3, day) for day in range(1, 7)],
}

#!/usr/bin/env python3
"""Writes pydantic.json: pydantic's schemas of everyday types, each with a valid value."""

import datetime as dt
import decimal
import enum
import ipaddress
import json
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BaseModel, Field


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []
    parent: "Tree | None" = Field(None, description="The tree above")


UUID = "9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d"
CASES: dict[str, tuple[Any, Any]] = {
    "any": (Any, {"a": [1.5e-7, None]}),
    "optional": (int | None, None),
    "positive float": (Annotated[float, Field(gt=0, le=0.5)], 0.25),
    "probability": (Annotated[float, Field(ge=0, lt=1)], 0.9),
    "price": (Annotated[float, Field(ge=0, multiple_of=0.01)], 19.99),
    "int64": (Annotated[int, Field(ge=-(2**63), le=2**63 - 1)], 2**63 - 1),
    "literal": (Literal[1234567890123456789, "a", True], 1234567890123456789),
    "enum": (Colour, "green"),
    "constrained string": (Annotated[str, Field(max_length=5, pattern=r"^\w+$")], "ab_1"),
    "decimal": (decimal.Decimal, "-1.50"),
    "money": (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "123.45"),
    "date": (dt.date, "2024-02-29"),
    "time": (dt.time, "23:59:01Z"),
    "datetime": (dt.datetime, "2025-01-31T08:00:00.5+01:00"),
    "timedelta": (dt.timedelta, "P3DT12H30M"),
    "uuid": (uuid.UUID, UUID),
    "uuid4": (pydantic.UUID4, UUID),
    "path": (pathlib.Path, "/tmp/a b"),
    "bytes": (bytes, "abc"),
    "base64": (pydantic.Base64Str, "aGk="),
    "base64url": (pydantic.Base64UrlStr, "aGk="),
    "secret": (pydantic.SecretStr, "hunter2"),
    "url": (pydantic.HttpUrl, "https://example.com/a?b=1#c"),
    "ipv4": (ipaddress.IPv4Address, "192.0.2.1"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::1"),
    "any address": (pydantic.IPvAnyAddress, "::1"),
    "interface": (ipaddress.IPv4Interface, "192.0.2.1/24"),
    "regex": (re.Pattern[str], r"^[a-z]+\d{2}(a|b)?$"),
    "tuple": (tuple[int, str], [1, "a"]),
    "dict": (Annotated[dict[str, int], Field(min_length=2)], {"a": 1, "b": 2}),
    "dict by enum": (dict[Colour, int], {"red": 1}),
    "dict by uuid": (dict[uuid.UUID, int], {UUID: 1}),
    "dict by pattern": (dict[Annotated[str, Field(pattern="^x")], int], {"xy": 1}),
    "set of enum": (set[Colour], ["red", "green"]),
    "set": (set[int], [3, 1, 2]),
    "union": (Cat | Dog, {"name": "Rex"}),
    "tagged union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat"}),
    "recursive": (Tree, {"label": "a", "children": [{"label": "b", "parent": None}]}),
}


def main() -> None:
    lines = []
    for name, (kind, value) in CASES.items():
        adapter = pydantic.TypeAdapter(kind)
        adapter.validate_json(json.dumps(value))
        lines.append(json.dumps({"name": name, "schema": adapter.json_schema(), "value": value}))
    path = pathlib.Path(__file__).with_name("pydantic.json")
    path.write_text("[\n" + ",\n".join(lines) + "\n]\n")


if __name__ == "__main__":
    main()

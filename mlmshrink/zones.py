"""Time zones as plain values, whichever library they come from."""

import datetime
import re

import pandas as pd

Zone = str | float
# By column of dates, its zone, or None if it has none.
Zones = dict[str, datetime.tzinfo | None]


def plain_zone(zone: datetime.tzinfo) -> Zone:
    """A zone's IANA name, or its seconds ahead of UTC. A zone that has neither counts as UTC."""
    # zoneinfo has a key and pytz a zone. dateutil only shows the file that it read.
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return str(name)
    if file := re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?(\w[\w/+-]*)'\)", repr(zone)):
        return file[1]
    return (zone.utcoffset(None) or datetime.timedelta()).total_seconds()


def plain_zones(zones: Zones) -> dict[str, Zone | None]:
    """Columns' zones, leaving out any that has neither a name nor a fixed offset."""
    return {
        name: None if zone is None else plain_zone(zone)
        for name, zone in zones.items()
        if zone is None or plain_zone(zone) or zone.utcoffset(None) is not None
    }


def time_zone(zone: Zone) -> datetime.tzinfo:
    """The zone that the installed pandas uses for a name, or for seconds ahead of UTC."""
    if isinstance(zone, str):
        named: datetime.tzinfo = pd.DatetimeTZDtype(tz=zone).tz
        return named
    return datetime.timezone(datetime.timedelta(seconds=zone))

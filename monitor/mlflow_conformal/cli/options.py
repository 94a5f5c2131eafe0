"""Flags that several commands share."""

from typing import Annotated

from typer import Option

READING = "Reading the data"
CHANNELS = "Sending alerts"

Json = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]


def _reading(text: str, metavar: str) -> object:
    return Option(help=text, metavar=metavar, rich_help_panel=READING)


Encoding = Annotated[str | None, _reading("Text encoding, such as cp1252. Default: detected.", "NAME")]
Delimiter = Annotated[str | None, _reading("Column separator. Default: detected.", "CHAR")]
Decimal = Annotated[str | None, _reading("Decimal mark, '.' or ','. Default: detected.", "CHAR")]
TimeFormat = Annotated[str | None, _reading("How times are written, such as %d/%m/%Y.", "FORMAT")]
Timezone = Annotated[
    str | None, _reading("Zone of times that name none, and of window edges. Default: UTC.", "ZONE")
]
Table = Annotated[str | None, _reading("The table to read, when DATA is a database URL.", "NAME")]
Query = Annotated[str | None, _reading("The SELECT to run, when DATA is a database URL.", "SQL")]

Webhook = Annotated[
    list[str] | None,
    Option(
        help="POST alerts as JSON to this URL, or to the one in env:NAME.",
        metavar="URL",
        rich_help_panel=CHANNELS,
    ),
]
Slack = Annotated[bool, Option("--slack", help="Send alerts to Slack.", rich_help_panel=CHANNELS)]
PagerDuty = Annotated[
    bool, Option("--pagerduty", help="Send critical alerts to PagerDuty.", rich_help_panel=CHANNELS)
]
Email = Annotated[
    list[str] | None, Option(help="Mail alerts here.", metavar="ADDRESS", rich_help_panel=CHANNELS)
]
MinSeverity = Annotated[
    list[str] | None,
    Option(
        help="The least severity that a channel is sent, as in slack=critical.",
        metavar="CHANNEL=LEVEL",
        rich_help_panel=CHANNELS,
    ),
]

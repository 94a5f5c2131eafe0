"""What a reader would see in some HTML or SVG."""

from html.parser import HTMLParser


class Parsed(HTMLParser):
    """The tags, attributes and text of a document. ``rows`` holds the cells of each table row."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.attributes, self.rows, self._pieces, self._open = [], [], [], [], None
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
        if tag in ("td", "th", "style"):
            self._open = tag
        if tag not in ("a", "code", "small", "span", "strong"):
            self._pieces.append(" ")

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.rows[-1][-1] = " ".join(self.rows[-1][-1].split())
        if tag == self._open:
            self._open = None

    def handle_data(self, data):
        if self._open != "style":
            self._pieces.append(data)
        if self._open in ("td", "th"):
            self.rows[-1][-1] += data

    @property
    def text(self):
        return " ".join("".join(self._pieces).split())

    def values(self, attribute):
        return [value for name, value in self.attributes if name == attribute]

"""Decides what a run may read, and whether it may run code."""

from pathlib import Path
from urllib.parse import unquote

from tunelathe.errors import InputError
from tunelathe.recipe.base import Settings


class Allow(Settings):
    sources: list[str] = []
    """Prefixes of what API callers may add to a deployed recipe. `hf://` covers the Hub, `hf://OWNER/` one owner,
    and `endpoint://NAME` one of the endpoints."""
    code: bool = False
    """Whether the operator's own recipes may read rows or metrics from a Python file. API callers' never may."""


class Access(Allow):
    trusted: list[str] | None = None
    """The sources that the operator wrote. None trusts them all, as when someone runs a recipe on their own machine."""
    site_file: str | None = None

    @property
    def is_deployed(self) -> bool:
        return self.trusted is not None

    def check(self, source: str, location: str | None = None) -> None:
        """Refuse a source that may not be read.

        Call for each source, and again with every other `location` that it leads to, such as a redirect's target.
        """
        address = location or source
        if self._trusts(source) or any(_is_under(address, prefix) for prefix in self.sources):
            return
        allowed = ", ".join(self.sources) or "none"
        where = self.site_file or "a site file that is given as --site"
        raise InputError(
            f"This site does not let API callers read {address}. Its allow.sources are: {allowed}. Use one of those, "
            f"or have its operator add this one to allow.sources in {where}, and run `deploy` or `up` again."
        )

    def check_code(self, source: str) -> None:
        if not self._trusts(source):
            raise InputError(
                f"{source} is code, which a recipe that arrives by API cannot run. Ask the operator to deploy it."
            )
        if not self.code:
            raise InputError(f"{source} is code. To let it run, put `allow: {{code: true}}` in a file given as --site.")

    def _trusts(self, source: str) -> bool:
        return self.trusted is None or source in self.trusted


def _is_under(address: str, prefix: str) -> bool:
    """Whether an address is under a prefix by whole parts: s3://corp admits neither corp-secret nor corp/../other."""
    if "://" not in address:
        return Path(prefix).is_absolute() and Path(address).resolve().is_relative_to(Path(prefix).resolve())
    if ".." in unquote(address).replace("\\", "/").split("/"):
        return False
    return address == prefix or address.startswith(prefix if prefix.endswith("/") else f"{prefix}/")

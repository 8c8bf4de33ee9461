"""Where a machine's outside programs are. Only a site file may name a command or an interpreter."""

from tunelathe.recipe.base import Settings


class Tools(Settings):
    pass

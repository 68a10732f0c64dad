"""Finding the members of a seam, such as the families, so that adding one takes a new file and no other change."""

import inspect
import pkgutil
from functools import cached_property
from importlib import import_module
from importlib.metadata import entry_points
from typing import Generic, TypeVar

from kinoloom.core.errors import InputError

Member = TypeVar("Member")


class Registry(Generic[Member]):
    """The classes that implement `base`, by their `name`.

    Kinoloom's own are found in the modules of `package`. Another package declares its own as entry points in `group`.
    """

    def __init__(self, base: type, package: str, group: str, *, folders_only: bool = False) -> None:
        """With `folders_only`, only the subpackages of `package` are imported and searched."""
        self._base, self._package, self._group, self._folders_only = base, package, group, folders_only

    def names(self) -> list[str]:
        """Kinoloom's own and then other packages', none of which is imported for this."""
        return list(dict.fromkeys([*self._own, *sorted(entry_points(group=self._group).names)]))

    def built_in(self) -> list[type[Member]]:
        """Kinoloom's own members, which no broken plugin can keep from loading."""
        return list(self._own.values())

    def __contains__(self, name: object) -> bool:
        """Whether there is a member of this name. Reading every package's entry points is slow, so that comes last."""
        return isinstance(name, str) and (name in self._own or name in self.names())

    def __getitem__(self, name: str) -> type[Member]:
        return self._own.get(name) or self._plugin(name)

    @cached_property
    def _own(self) -> dict[str, type[Member]]:
        found = pkgutil.iter_modules(import_module(self._package).__path__, f"{self._package}.")
        modules = [import_module(each.name) for each in found if each.ispkg or not self._folders_only]
        values = [value for module in modules for value in vars(module).values()]
        members = {value.name: value for value in values if self._implements(value) and "name" in vars(value)}
        return dict(sorted(members.items()))

    def _plugin(self, name: str) -> type[Member]:
        entry = entry_points(group=self._group)[name]
        item = f"The plugin {name} ({entry.value})"
        try:
            member = entry.load()
        except Exception as error:
            raise InputError(f"{item} cannot be imported ({error!r}); mend or uninstall its package.") from error
        if not self._implements(member) or getattr(member, "name", None) != name:
            base = self._base.__name__
            raise InputError(f'{item} must be a {base} with all its abstract members, and name = "{name}".')
        return member

    def _implements(self, value: object) -> bool:
        return inspect.isclass(value) and issubclass(value, self._base) and not inspect.isabstract(value)

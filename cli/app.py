"""What every command gets: its options, its database, and errors that give the remedy."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, Concatenate

import click
from pydantic import ValidationError
from pymongo.database import Database
from pymongo.errors import OperationFailure

from truetally.cli import local
from truetally.cli.output import note, print_json
from truetally.core.catalogue import Catalogue
from truetally.core.errors import InvalidCatalogue, InvalidConfiguration, TruetallyError
from truetally.mongo.connection import connect
from truetally.mongo.failures import explained
from truetally.mongo.queries import Document
from truetally.store.config import Config
from truetally.store.store import SHARED_PREFIX, Store

if TYPE_CHECKING:
    from truetally.projector import Admin

DEFAULT_CATALOGUE = "truetally.review:CATALOGUE"
# As a catalogue's name, it asks for the rollups alone.
NO_CATALOGUE = "none"


class App:
    def __init__(
        self, uri: str | None, catalogue_names: Sequence[str] | str, as_json: bool, exits: ExitStack
    ) -> None:
        """Each of `catalogue_names` may be a list, separated by commas or spaces."""
        self._given_uri = uri
        text = catalogue_names if isinstance(catalogue_names, str) else " ".join(catalogue_names)
        self.given_catalogues = list(dict.fromkeys(text.replace(",", " ").split()))
        self.as_json = as_json
        self.exits = exits

    @cached_property
    def uri(self) -> str:
        uri = self._given_uri or local.running_uri()
        if uri is None:
            note("No --uri or TRUETALLY_URI given: starting the local MongoDB.")
        return uri or local.start()

    @property
    def catalogue_names(self) -> list[str]:
        return [it for it in self.given_catalogues or [DEFAULT_CATALOGUE] if it != NO_CATALOGUE]

    @property
    def catalogue_name(self) -> str:
        """For a command that works on exactly one."""
        if len(names := self.catalogue_names) != 1:
            raise click.UsageError(
                f"This command works on one catalogue, and was given {', '.join(names) or 'none'}. "
                "Name one with --catalogue, which overrides TRUETALLY_CATALOGUE."
            )
        return names[0]

    @cached_property
    def catalogues(self) -> list[Catalogue]:
        return list(map(load_catalogue, self.catalogue_names))

    @cached_property
    def catalogue(self) -> Catalogue:
        return load_catalogue(self.catalogue_name)

    @cached_property
    def config(self) -> Config:
        try:
            return Config()
        except ValidationError as error:
            problem = error.errors()[0]
            name = f"TRUETALLY_{str(problem['loc'][0]).upper()}"
            raise InvalidConfiguration(f"{name}: {problem['msg']}. Correct or unset it.") from None

    @cached_property
    def database(self) -> Database[Document]:
        database = connect(self.uri)
        self.exits.callback(database.client.close)
        return database

    @property
    def parts(self) -> tuple[Database[Document], Catalogue, Config]:
        """The arguments of Admin, Hook, Projector and Reader."""
        catalogue, config = self.catalogue, self.config
        return self.database, catalogue, config

    @cached_property
    def catalogues_in_use(self) -> list[Catalogue]:
        """As `catalogues`, but a database that has only rollups does not get the default one."""
        if self.given_catalogues:
            return self.catalogues
        from truetally.store import installation

        # Whoever may not look is told so by the command itself.
        with suppress(OperationFailure):
            if installation.has_only_rollups(self.store):
                return []
        return self.catalogues

    def one_admin(self) -> Admin:
        """For a command that works on one catalogue, or on the rollups alone."""
        return self.admins([self.catalogue] if self.catalogues_in_use else [])[0]

    def admins(self, catalogues: Sequence[Catalogue]) -> list[Admin]:
        """One for each, or one with none."""
        from truetally.projector import Admin

        config = self.config
        if not catalogues:
            return [Admin(self.database, None, config)]
        admins = [Admin(self.database, it, config) for it in catalogues]
        if len({admin.store.prefix for admin in admins}) < len(admins):
            raise InvalidConfiguration(SHARED_PREFIX)
        return admins

    @cached_property
    def store(self) -> Store:
        return Store(*self.parts)

    def report(self, document: object, for_people: Callable[[], None]) -> None:
        if self.as_json:
            print_json(document)
        else:
            for_people()


def load_catalogue(name: str) -> Catalogue:
    module, _, attribute = name.partition(":")
    # As with other servers' module:name options, the working directory counts.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        catalogue = getattr(import_module(module), attribute)
    except TruetallyError:
        raise
    except Exception as error:
        raise InvalidCatalogue(
            f"Cannot load the catalogue {name!r} ({type(error).__name__}: {error}). "
            "Name it as module:variable, importable from this directory."
        ) from error
    if not isinstance(catalogue, Catalogue):
        raise InvalidCatalogue(f"{name} is not a Catalogue. Name the variable that holds one.")
    return catalogue


def with_app(command: Callable[Concatenate[App, ...], int | None]) -> Callable[..., None]:
    """Adds the common options. The command returns 1 for a finding."""

    @click.option("--uri", envvar="TRUETALLY_URI", help="MongoDB URI that names the database.")
    @click.option(
        "--catalogue",
        "catalogues",
        envvar="TRUETALLY_CATALOGUE",
        multiple=True,
        metavar="MODULE:NAME",
        help="The catalogue, or none. Repeat it for run, init, doctor and status. "
        "Default: systematic review.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
    @wraps(command)
    def run(uri: str | None, catalogues: Sequence[str], as_json: bool, **arguments: Any) -> None:
        try:
            with explained(), ExitStack() as exits:
                status = command(App(uri, catalogues, as_json, exits), **arguments)
        except TruetallyError as error:
            if as_json:
                print_json(error.to_dict())
            note(f"{type(error).__name__}: {error}")
            status = 1
        if status:
            sys.exit(status)

    return run

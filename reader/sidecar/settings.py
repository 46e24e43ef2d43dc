"""Who may call the sidecar. Each setting can be given as TRUETALLY_<NAME>."""

from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from truetally.core.errors import InvalidConfiguration


class SidecarSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="TRUETALLY_", env_ignore_empty=True, frozen=True)

    jwt_secret: SecretStr | None = None
    jwt_public_key: str | None = None
    jwks_url: str | None = None
    jwks_refresh_seconds: PositiveFloat = 300.0
    jwks_retry_seconds: PositiveFloat = 10.0
    jwt_issuer: str | None = None
    jwt_audience: str | None = None
    jwt_subject_claim: str = Field(default="sub", min_length=1)
    cors_origins: Annotated[tuple[str, ...], NoDecode] = ()
    # Lets callers run a rollup's pipeline live, which can take long, so that pages can time both.
    compare_live: bool = False

    @classmethod
    def from_environment(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:
            problem = error.errors()[0]
            name = f"TRUETALLY_{str(problem['loc'][0]).upper()}"
            raise InvalidConfiguration(f"{name}: {problem['msg']}. Correct or unset it.") from None

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _origins(cls, given: Any) -> tuple[str, ...]:
        listed = given.replace(",", " ").split() if isinstance(given, str) else given
        origins = tuple(origin.lower().rstrip("/") for origin in listed)
        for origin in origins:
            parts = urlsplit(origin)
            if origin != "*" and (not parts.netloc or parts.path):
                raise ValueError(f"{origin!r} is not an origin such as https://app.example.org")
        return origins

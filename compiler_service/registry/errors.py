"""Defines the registry's errors, with Confluent Schema Registry's codes."""

from enum import IntEnum


class Code(IntEnum):
    """An error code of Confluent's. Its first three digits are the HTTP status."""

    BAD_REQUEST = 400
    NO_SUBJECT = 40401
    NO_VERSION = 40402
    NO_SCHEMA = 40403
    SUBJECT_IS_DELETED = 40404
    SUBJECT_IS_LIVE = 40405
    VERSION_IS_DELETED = 40406
    VERSION_IS_LIVE = 40407
    NO_SETTING = 40408
    INCOMPATIBLE = 40901
    INVALID_SCHEMA = 42201
    INVALID_VERSION = 42202
    INVALID_LEVEL = 42203
    NOT_PERMITTED = 42205
    REFERENCED = 42206
    INVALID_SUBJECT = 42208
    TOO_LARGE = 42209
    STORE = 50001
    TIMEOUT = 50002


class RegistryError(Exception):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code

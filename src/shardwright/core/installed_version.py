"""Which release of a package is installed."""


def installed_version(package: str) -> str:
    """The package's version. Shardwright itself has none when it runs from a clone's `src`."""
    from importlib.metadata import PackageNotFoundError, version  # slow to import

    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"

"""Locate the parts of an xlsx or xlsb file, which are entries of a zip archive that refer to each other by id."""

import posixpath
from xml.etree import ElementTree
from zipfile import ZipFile


class OfficePackage:
    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        # Part names are case-insensitive, and some Windows programs write them with backslashes.
        self._entry_names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}
        root_relationships = self._read_relationships("")
        self._workbook_path = _find_target(root_relationships, "officeDocument") or "xl/workbook.xml"
        self.is_binary = self._workbook_path.endswith(".bin")  # xlsb
        self._relationships = self._read_relationships(self._workbook_path)

    def read_workbook(self) -> bytes:
        return self._read_part(self._workbook_path)

    def read_sheet(self, relationship_id: str) -> bytes:
        _type, path = self._relationships[relationship_id]
        return self._read_part(path)

    def read_styles(self) -> bytes:
        """Return the part beside the workbook, from which calamine reads the styles, or no bytes if it is absent."""
        directory, name = posixpath.split(self._workbook_path)
        return self._read_part(posixpath.join(directory, f"styles{posixpath.splitext(name)[1]}"))

    def _read_part(self, path: str) -> bytes:
        entry_name = self._entry_names.get(path.lower())
        return self._archive.read(entry_name) if entry_name else b""

    def _read_relationships(self, path: str) -> dict[str, tuple[str, str]]:
        """Return the type and the target path of each relationship of the part at `path`, by id."""
        directory, name = posixpath.split(path)
        content = self._read_part(posixpath.join(directory, "_rels", f"{name}.rels"))
        return {
            element.get("Id", ""): (
                posixpath.basename(element.get("Type", "")),
                posixpath.normpath(posixpath.join("/", directory, element.get("Target", ""))).lstrip("/"),
            )
            for element in (ElementTree.fromstring(content) if content else ())
        }


def _find_target(relationships: dict[str, tuple[str, str]], relationship_type: str) -> str | None:
    return next((path for actual_type, path in relationships.values() if actual_type == relationship_type), None)

"""A workbook file of any format. Calamine reads its values, and this package's scanners supply what it omits."""

import io
import zipfile
from collections.abc import Callable
from concurrent.futures import Future

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from steelyard.data.readers.storage import Storage
from steelyard.data.readers.workbook.biff import is_encrypted_compound_file, scan_xls_sheet, scan_xlsb_sheet
from steelyard.data.readers.workbook.compound_file import CompoundFile
from steelyard.data.readers.workbook.metadata import CellRange, SheetMetadata, SheetValues
from steelyard.data.readers.workbook.ods import OdsFile, is_encrypted_ods
from steelyard.data.readers.workbook.package import OfficePackage
from steelyard.data.readers.workbook.xlsx import scan_xlsx_sheet
from steelyard.data.threads import run_in_background, run_interruptibly
from steelyard.errors import InputError
from steelyard.i18n import _

MAX_UNCOMPRESSED_BYTES = 1 << 30
MAX_CELLS = 20_000_000


class WorkbookFile:
    """Every method raises `InputError` for a file that is corrupt, encrypted or too large."""

    def __init__(self, storage: Storage) -> None:
        self.path = storage.name
        if storage.size > MAX_UNCOMPRESSED_BYTES:
            raise self._build_size_error()
        content = storage.read(0, storage.size)
        self._container = self._run_parser(lambda: self._open_container(content))
        self._workbook = self._run_parser(lambda: CalamineWorkbook.from_filelike(io.BytesIO(content)))
        self._xlsx_scans: dict[str, Future[SheetMetadata]] = {}
        self.sheet_names = self._workbook.sheet_names
        self.visible_sheet_names = [
            sheet.name
            for sheet in self._workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]

    def start_scan(self, name: str) -> None:
        """Scan an xlsx sheet in the background, concurrently with calamine's parse."""
        package = self._container
        if isinstance(package, OfficePackage) and not package.is_binary and name not in self._xlsx_scans:
            self._xlsx_scans[name] = run_in_background(lambda: scan_xlsx_sheet(package, name))

    def load_sheet(self, name: str) -> CalamineSheet:
        # The scanners find the merged cells of the XML formats, which saves calamine a second pass over the sheet.
        is_binary = isinstance(self._container, CompoundFile) or (
            isinstance(self._container, OfficePackage) and self._container.is_binary
        )
        sheet = self._run_parser(lambda: self._workbook.get_sheet_by_name(name, load_merged_cells=is_binary))
        if sheet.end:
            self._check_cell_count((sheet.end[0] + 1) * (sheet.end[1] + 1))
        return sheet

    def read_values(self, sheet: CalamineSheet, row_limit: int | None = None) -> SheetValues:
        """Return calamine's values, without corrections."""
        return self._run_parser(lambda: sheet.to_python(skip_empty_area=False, nrows=row_limit, preserve_errors=True))

    def read_sheet(self, sheet: CalamineSheet) -> tuple[SheetValues, SheetMetadata]:
        """Return the corrected values of a sheet, and its metadata."""
        self.start_scan(sheet.name)
        values = self.read_values(sheet)
        metadata = self._run_parser(lambda: self._scan_sheet(sheet, values))
        self._run_parser(lambda: self._apply_corrections(values, metadata))
        return values, metadata

    def _open_container(self, content: bytes) -> CompoundFile | OfficePackage | OdsFile:
        """Return the container of an xls, an xlsx or xlsb, or an ods file. Calamine does not report encryption."""
        if not content.startswith(b"PK"):
            compound_file = CompoundFile(content)
            if is_encrypted_compound_file(compound_file):
                raise self._build_password_error()
            return compound_file
        archive = zipfile.ZipFile(io.BytesIO(content))
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
            raise self._build_size_error()
        if is_encrypted_ods(archive):
            raise self._build_password_error()
        return OdsFile(archive) if "content.xml" in archive.namelist() else OfficePackage(archive)

    def _scan_sheet(self, sheet: CalamineSheet, values: SheetValues) -> SheetMetadata:
        match self._container:
            case OdsFile() as ods_file:
                return ods_file.scan_sheet(sheet.name)
            case OfficePackage(is_binary=False):
                return self._xlsx_scans.pop(sheet.name).result()
            case OfficePackage() as package:
                metadata = scan_xlsb_sheet(package, sheet.name, values)
            case compound_file:
                metadata = scan_xls_sheet(compound_file, self.sheet_names.index(sheet.name), values)
        metadata.merged_ranges = [CellRange(*start, *end) for start, end in sheet.merged_cell_ranges]
        return metadata

    def _apply_corrections(self, values: SheetValues, metadata: SheetMetadata) -> None:
        """Enlarge `values` if necessary: calamine omits the rows and columns that hold only uncalculated formulas."""
        ranges = [cells for cells, _value in metadata.corrections]
        if not ranges:
            return
        row_count = max(len(values), max(cells.bottom for cells in ranges) + 1)
        column_count = max(len(values[0]) if values else 0, max(cells.right for cells in ranges) + 1)
        self._check_cell_count(row_count * column_count)
        self._check_cell_count(sum((bottom - top + 1) * (right - left + 1) for top, left, bottom, right in ranges))
        values += ([] for _row in range(row_count - len(values)))
        for row_values in values:
            row_values += [""] * (column_count - len(row_values))
        for (top, left, bottom, right), value in metadata.corrections:
            for row_values in values[top : bottom + 1]:
                row_values[left : right + 1] = [value] * (right - left + 1)

    def _run_parser[Output](self, parse: Callable[[], Output]) -> Output:
        """Call `parse`. On corrupt content, calamine, zipfile and the scanners raise exceptions of many types."""
        try:
            return run_interruptibly(parse)
        except InputError:
            raise
        except BaseException as error:
            # A Rust panic derives from BaseException, and its class cannot be imported.
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            if "limit exceeded" in str(error):
                raise self._build_size_error() from None
            raise InputError(
                _(
                    "Cannot read {path} as a workbook: {reason}. Unpack it if it is an archive, or save it again as "
                    "xlsx.",
                    path=self.path,
                    reason=str(error) or type(error).__name__,
                )
            ) from None

    def _check_cell_count(self, cell_count: int) -> None:
        if cell_count > MAX_CELLS:
            raise self._build_size_error()

    def _build_password_error(self) -> InputError:
        return InputError(_("{path} is protected by a password. Save a copy without one.", path=self.path))

    def _build_size_error(self) -> InputError:
        return InputError(
            _(
                "{path} exceeds the limits for a workbook: {cells} cells in the used range of a sheet, and {size} GiB "
                "uncompressed. Delete any stray cells far from the table, or save it as CSV or Parquet, which have no "
                "limit.",
                path=self.path,
                cells=f"{MAX_CELLS:,}",
                size=MAX_UNCOMPRESSED_BYTES >> 30,
            )
        )

"""From a DICOM file's pixel data to its values, and to the picture that a viewer shows."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydicom import Dataset, encaps, pixels, uid
from pydicom.dataset import FileMetaDataset

from fedad.data.imaging import remarks
from fedad.data.imaging.scan import ReadOptions, Scan, from_colour
from fedad.errors import DataError

# A slice of these keeps its values, as it does in a volume: its window is one choice of many.
_TOMOGRAPHY = ("CT", "MR", "PT", "NM")
_TOMOGRAPHY_CLASSES = ("CT Image", "MR Image", "Positron", "PET Image", "Nuclear")
# pydicom needs further packages for some or all of each. SimpleITK has its own decoders.
_BY_SIMPLEITK = (
    uid.JPEGExtended12Bit,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEGLSNearLossless,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
)
_END_OF_IMAGE = b"\xff\xd9"


def decompress(header: Dataset, frames: int) -> np.ndarray:
    """The stored values, shaped (frames, rows, columns) with a last axis for any colour."""
    # The standard's default, for files that have no meta information.
    syntax = header.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    try:
        values = pixels.pixel_array(header)
    except RuntimeError as error:  # which NotImplementedError is, too
        rescued = _decompress_jpeg(header, frames) if syntax in _BY_SIMPLEITK else None
        if rescued is None:
            raise DataError(
                f"its pixels, compressed as {syntax.name}, are damaged or cannot be decoded: "
                "export it uncompressed, or convert it to NIfTI with dcm2niix"
            ) from error
        values = rescued
    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)[..., :3]
    values = values.reshape(frames, header.Rows, header.Columns, -1)
    return values if values.shape[-1] == 3 else values[..., 0]


def to_image(
    stored: np.ndarray, header: Dataset, units: Dataset, curve: Dataset | None, options: ReadOptions
) -> Scan:
    """One frame. `units` holds its rescaling, and `curve` any VOI LUT or window."""
    if stored.ndim == 3:
        return from_colour(stored)
    if units.get("ModalityLUTSequence"):
        values = pixels.apply_modality_lut(stored, units).astype(np.float32)
    else:
        slope, intercept = units.get("RescaleSlope") or 1, units.get("RescaleIntercept") or 0
        values = stored.astype(np.float32) * np.float32(slope) + np.float32(intercept)
    if options.raw:
        return Scan(values)
    shown, notes = values, []
    if curve is not None and options.curve and not _is_tomography(header):
        try:
            shown = _through_curve(values, curve)
        except (ValueError, TypeError, AttributeError, IndexError):
            notes.append(remarks.BAD_CURVE)
    padding = _padding(stored, header)
    if padding is not None and not _is_background(values[padding], values.min(), header):
        shown = np.where(padding, np.nan, shown)
        notes.append(remarks.PADDING)
    return Scan(values, notes=tuple(notes), display=None if shown is values else shown[..., None])


def _is_tomography(header: Dataset) -> bool:
    kind = uid.UID(header.get("SOPClassUID") or "").name
    return header.get("Modality") in _TOMOGRAPHY or any(s in kind for s in _TOMOGRAPHY_CLASSES)


def _through_curve(values: np.ndarray, curve: Dataset) -> np.ndarray:
    """The first VOI LUT, or else the first window (DICOM PS3.3, C.11.2), or else `values`.

    pydicom's `apply_voi_lut` takes whole numbers only, which rescaled values need not be.
    """
    if tables := curve.get("VOILUTSequence"):
        count, first, _ = tables[0].LUTDescriptor
        table = tables[0].LUTData
        if isinstance(table, bytes):
            order = ">" if tables[0].original_encoding[1] is False else "<"
            table = np.frombuffer(table, "u1" if len(table) == count else f"{order}u2")
        shown = np.interp(values, first + np.arange(len(table)), table)
    elif curve.get("WindowCenter") is not None and curve.get("WindowWidth") is not None:
        centre, width = (float(np.ravel(x)[0]) for x in (curve.WindowCenter, curve.WindowWidth))
        function = curve.get("VOILUTFunction") or "LINEAR"
        if function == "LINEAR":
            centre, width = centre - 0.5, width - 1
        if not width > 0:
            raise ValueError("the window is empty")
        offset = (values - centre) / width
        shown = np.tanh(2 * offset) if function == "SIGMOID" else offset.clip(-0.5, 0.5)
    else:
        return values
    if not shown.min() < shown.max():
        raise ValueError("the curve hides the image")
    return shown.astype(np.float32)


def _padding(stored: np.ndarray, header: Dataset) -> np.ndarray | None:
    """The pixels that the header declares to be outside the scan (PS3.3, C.7.5.1.1.2), if any."""
    names = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    limits = [value for name in names if isinstance(value := header.get(name), int)]
    if not limits:
        return None
    # The cast mends a signed value that was written as unsigned, such as 63536 for -2000.
    ends = np.array(limits).astype(stored.dtype)
    padding = (stored >= ends.min()) & (stored <= ends.max())
    return padding if padding.any() else None


def _is_background(padding: np.ndarray, lowest: float, header: Dataset) -> bool:
    """Whether the padding is black already, at the value of air in CT or in MR."""
    is_black = header.PhotometricInterpretation == "MONOCHROME2" and padding.max() == lowest
    return is_black and (lowest == 0 or -1024 <= lowest <= -1000)


def _decompress_jpeg(header: Dataset, frames: int) -> np.ndarray | None:
    """None if the data is damaged. SimpleITK gets the bare pixels, so that it rescales nothing."""
    import SimpleITK as sitk

    streams = encaps.generate_frames(header.PixelData, number_of_frames=frames)
    if not all(_END_OF_IMAGE in stream[-16:] for stream in streams):
        return None
    bare = Dataset()
    bare.file_meta = FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = header.file_meta.TransferSyntaxUID
    bare.SOPClassUID, bare.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "2.25.0"
    for element in header.group_dataset(0x0028)[:0x00280104]:  # size, samples and bit depth
        bare.add(element)
    if header.SamplesPerPixel == 1:
        bare.add_new("PhotometricInterpretation", "CS", "MONOCHROME2")
    bare.add(header["PixelData"])
    with TemporaryDirectory() as folder:
        bare.save_as(file := Path(folder) / "pixels.dcm", enforce_file_format=True)
        try:
            return sitk.GetArrayFromImage(sitk.ReadImage(file, imageIO="GDCMImageIO"))
        except RuntimeError:
            return None

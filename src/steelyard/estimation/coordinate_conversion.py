"""Convert certificates between a problem's working coordinates and the model's own parameters."""

from collections.abc import Callable, Sequence
from fractions import Fraction

from steelyard.design.coordinates import Coordinates, ExactVector, to_exact, to_floats
from steelyard.results.fit import Certificate, PreciseCertificate

type _Conversion = Callable[[Sequence[Fraction]], ExactVector]


def certificate_to_model(certificate: Certificate, coordinates: Coordinates, size: int) -> Certificate:
    """Floats cannot hold these vectors in the model's parameters, so the exact ones are kept beside them."""
    vectors = _convert(_get_vectors(certificate), coordinates.point_to_model, coordinates.direction_to_model, size)
    origin = None if coordinates.origin is None else coordinates.direction_to_model(coordinates.origin)
    return _set_vectors(certificate, vectors)._replace(precise=PreciseCertificate(**vectors, origin=origin))


def certificate_to_working(certificate: Certificate, coordinates: Coordinates, size: int) -> Certificate:
    if not coordinates.is_preconditioned:
        return certificate
    vectors = _convert(_get_vectors(certificate), coordinates.point_to_working, coordinates.direction_to_working, size)
    return _set_vectors(certificate, vectors)._replace(precise=None)


def get_anchor(certificate: Certificate) -> ExactVector | None:
    """Return the point from which the lower bound is derived, if the certificate has one of its own."""
    return _get_vectors(certificate).get("point")


def floats_match_precise(certificate: Certificate) -> bool:
    """Return whether each vector that is given both in floats and in `precise` is the same, after rounding."""
    if certificate.precise is None:
        return True
    precise_vectors, float_vectors = _get_vectors(certificate), _get_vectors(certificate._replace(precise=None))
    return all(
        to_floats(precise_vectors[name]).tolist() == to_floats(float_vectors[name]).tolist()
        for name in precise_vectors.keys() & float_vectors.keys()
    )


def _get_vectors(certificate: Certificate) -> dict[str, ExactVector]:
    if (precise := certificate.precise) is not None:
        return {name: list(precise[name]) for name in ("point", "tilt", "witness", "direction") if precise[name]}
    vectors = {name: to_exact(certificate[name]) for name in ("point", "tilt", "witness") if certificate[name]}
    if certificate.directions:
        vectors["direction"] = [
            sum(entries, Fraction(0)) for entries in zip(*map(to_exact, certificate.directions), strict=True)
        ]
    return vectors


def _set_vectors(certificate: Certificate, vectors: dict[str, ExactVector]) -> Certificate:
    floats = {name: to_floats(vector).tolist() for name, vector in vectors.items()}
    direction = floats.pop("direction", None)
    return certificate._replace(**floats, directions=direction and [direction])


def _convert(
    vectors: dict[str, ExactVector], convert_point: _Conversion, convert_direction: _Conversion, size: int
) -> dict[str, ExactVector]:
    """Under max, the tilt has one more entry, for the epigraph variable, which no change of basis touches."""
    return {
        name: (convert_point if name == "point" else convert_direction)(vector[:size]) + vector[size:]
        for name, vector in vectors.items()
    }

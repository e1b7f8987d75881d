"""Bodies of the type multipart/form-data, each after its Content-Type."""

from collections.abc import Iterator


def seeds() -> Iterator[bytes]:
    field = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n'
    file = b'--b\r\ncontent-disposition: form-data; filename="a\\";b"; name=file\r\nContent-Type: a/b\r\n\r\n\0\r\n'
    yield b"multipart/form-data; boundary=b\n" + field + file + b"--b--\r\n"
    yield b'Multipart/Form-Data; charset=utf-8; boundary="b"\nbefore\r\n' + file + b"--b--"

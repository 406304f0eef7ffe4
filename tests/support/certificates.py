"""Certificates for the tests of TLS."""

import subprocess


def issue(directory, name, san, signer="ca"):
    command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-nodes", "-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}"]
    command += ["-addext", f"subjectAltName={san}"]
    if signer:
        command += ["-CA", f"{signer}.crt", "-CAkey", f"{signer}.key"]
        command += ["-addext", "basicConstraints=CA:FALSE"]
    else:
        command += ["-addext", "keyUsage=keyCertSign"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)

"""The CIR paper's centralized networks, which see all receivers' CIRs as one image."""

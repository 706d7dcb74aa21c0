"""The simulator's engine on separate machines, over NVIDIA FLARE.

At the server, `federation` and `backend` send the driver's requests through a `site_group`. At each
site, an `endpoint` hands them to the engine's `Site`, and masks the answers. Only `flare_apps`,
`provision`, `submit` and `trial` need FLARE itself.
"""

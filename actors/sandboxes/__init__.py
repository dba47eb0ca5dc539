"""Running a model's code apart from the host. The isolation itself is bubblewrap's, Docker's or Podman's.

- `base` has the interface, and `opening` chooses a back end and applies what the user allows.
- `local` has bubblewrap and `none`. Their commands are started by `server`, among the host's `system`.
- `containers` has Docker and Podman, with their `images` and the `shells` that run their commands.
- `forwarding` and `relay` let a program inside reach one port of the host.
"""

# Untested. Build it from the top of the checkout.
FROM rust:1.95-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source/crates/slipring-cli --root /installed

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /installed/bin/slipring /usr/local/bin/
USER 65534
ENTRYPOINT ["slipring"]

//! The methods that a stream, and a half that it has lent, pass on to an owned half.

/// Those of [`OwnedReadHalf`](super::OwnedReadHalf), for a type that has one in `$field`.
macro_rules! forward_reading {
    ($field:tt) => {
        /// See [`OwnedReadHalf::peek`](crate::OwnedReadHalf::peek).
        ///
        /// # Cancel safety
        /// It is cancel safe.
        pub async fn peek(&self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.$field.peek(buffer).await
        }

        /// See [`OwnedReadHalf::poll_peek`](crate::OwnedReadHalf::poll_peek).
        pub fn poll_peek(
            &self,
            cx: &mut std::task::Context<'_>,
            buffer: &mut tokio::io::ReadBuf<'_>,
        ) -> std::task::Poll<std::io::Result<usize>> {
            self.$field.poll_peek(cx, buffer)
        }

        /// See [`OwnedReadHalf::readable`](crate::OwnedReadHalf::readable).
        ///
        /// # Cancel safety
        /// It is cancel safe.
        pub async fn readable(&self) -> std::io::Result<()> {
            self.$field.readable().await
        }

        /// See [`OwnedReadHalf::poll_read_ready`](crate::OwnedReadHalf::poll_read_ready).
        pub fn poll_read_ready(
            &self,
            cx: &mut std::task::Context<'_>,
        ) -> std::task::Poll<std::io::Result<()>> {
            self.$field.poll_read_ready(cx)
        }

        /// See [`OwnedReadHalf::try_read`](crate::OwnedReadHalf::try_read).
        pub fn try_read(&self, buffer: &mut [u8]) -> std::io::Result<usize> {
            self.$field.try_read(buffer)
        }

        /// See [`OwnedReadHalf::try_read_vectored`](crate::OwnedReadHalf::try_read_vectored).
        pub fn try_read_vectored(
            &self,
            buffers: &mut [std::io::IoSliceMut<'_>],
        ) -> std::io::Result<usize> {
            self.$field.try_read_vectored(buffers)
        }

        /// See [`OwnedReadHalf::try_read_buf`](crate::OwnedReadHalf::try_read_buf).
        pub fn try_read_buf<B: bytes::BufMut>(&self, buffer: &mut B) -> std::io::Result<usize> {
            self.$field.try_read_buf(buffer)
        }
    };
}

/// Those of [`OwnedWriteHalf`](super::OwnedWriteHalf), for a type that has one in `$field`.
macro_rules! forward_writing {
    ($field:tt) => {
        /// See [`OwnedWriteHalf::writable`](crate::OwnedWriteHalf::writable).
        ///
        /// # Cancel safety
        /// It is cancel safe.
        pub async fn writable(&self) -> std::io::Result<()> {
            self.$field.writable().await
        }

        /// See [`OwnedWriteHalf::poll_write_ready`](crate::OwnedWriteHalf::poll_write_ready).
        pub fn poll_write_ready(
            &self,
            cx: &mut std::task::Context<'_>,
        ) -> std::task::Poll<std::io::Result<()>> {
            self.$field.poll_write_ready(cx)
        }

        /// See [`OwnedWriteHalf::try_write`](crate::OwnedWriteHalf::try_write).
        pub fn try_write(&self, bytes: &[u8]) -> std::io::Result<usize> {
            self.$field.try_write(bytes)
        }

        /// See [`OwnedWriteHalf::try_write_vectored`](crate::OwnedWriteHalf::try_write_vectored).
        pub fn try_write_vectored(
            &self,
            slices: &[std::io::IoSlice<'_>],
        ) -> std::io::Result<usize> {
            self.$field.try_write_vectored(slices)
        }
    };
}

/// Those that both halves have, for a type that has either in `$field`.
macro_rules! forward_common {
    ($field:tt) => {
        /// Our end of the TCP connection by which the two ends met.
        pub fn local_addr(&self) -> std::io::Result<std::net::SocketAddr> {
            self.$field.local_addr()
        }

        /// The peer's end of the TCP connection by which the two ends met.
        pub fn peer_addr(&self) -> std::io::Result<std::net::SocketAddr> {
            self.$field.peer_addr()
        }

        /// Waits until a read or a write would not block, whichever `interest` names, and says which.
        ///
        /// # Cancel safety
        /// It is cancel safe.
        pub async fn ready(
            &self,
            interest: tokio::io::Interest,
        ) -> std::io::Result<tokio::io::Ready> {
            self.$field.ready(interest).await
        }
    };
}

pub(super) use {forward_common, forward_reading, forward_writing};

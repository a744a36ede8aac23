//! The certificate that the service shows.

use std::sync::Arc;

use anyhow::{Result, anyhow, bail, ensure};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::crypto::aws_lc_rs;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{Error, ServerConfig};

pub(crate) struct Tls(TlsAcceptor);

impl Tls {
    /// The chain starts with the service's own certificate.
    pub(crate) fn from_pem(chain: &str, key: &str) -> Result<Self> {
        let chain: Vec<_> = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>()?;
        ensure!(!chain.is_empty(), "the certificate file holds no PEM certificate");
        // The cause may quote the key.
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
            .map_err(|_| anyhow!("the key file holds no PEM private key without a passphrase"))?;
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
        let mut config = match builder.with_single_cert(chain, key) {
            Err(Error::InconsistentKeys(_)) => bail!("the key is not that of the first certificate"),
            other => other?,
        };
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Self(Arc::new(config).into()))
    }

    pub(in crate::http) fn acceptor(&self) -> TlsAcceptor {
        self.0.clone()
    }
}

//! Gives object_store our HTTP client, and notes the region that S3 names when it refuses a request.

use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};

use crate::network;

/// Connects to the store, and to whoever hands out its credentials.
#[derive(Clone, Debug, Default)]
pub struct Connector {
    /// object_store leaves the headers out of its errors, so this one is kept here.
    bucket_region: Arc<Mutex<Option<String>>>,
}

impl Connector {
    /// The `x-amz-bucket-region` of the last refusal that had one.
    pub fn take_bucket_region(&self) -> Option<String> {
        self.bucket_region.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let allow_http = options.get_config_value(&ClientConfigKey::AllowHttp);
        let https_only = allow_http.is_none_or(|allowed| allowed != "true");
        let client = network::client(|builder| builder.https_only(https_only))
            .map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
        Ok(HttpClient::new(Service { client, bucket_region: Arc::clone(&self.bucket_region) }))
    }
}

#[derive(Debug)]
struct Service {
    client: reqwest::Client,
    bucket_region: Arc<Mutex<Option<String>>>,
}

#[async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = self.client.call(request).await?;
        if !response.status().is_success()
            && let Some(region) = response.headers().get("x-amz-bucket-region")
        {
            let region = region.to_str().ok().map(str::to_owned);
            *self.bucket_region.lock().unwrap_or_else(PoisonError::into_inner) = region;
        }
        Ok(response)
    }
}

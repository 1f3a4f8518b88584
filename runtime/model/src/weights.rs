//! Which tensors make up a model.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Result, bail};

use crate::layer_weights::Layer;
use crate::{Checkpoint, Config, Expert, Loader, Mixture, Rank, Storage, Tensor};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const FINAL_NORM: &str = "model.norm.weight";
pub(crate) const LAYERS: &str = "model.layers.";
/// More than a hundred random layers add up to, at about 2 each.
const DUMMY_EMBEDDING_SPREAD: f32 = 1024.0;

/// Found and checked, and not yet read. Lists of tensors are to be joined.
pub struct OnDisk;

impl Storage for OnDisk {
    type Matrix = Vec<Tensor>;
    type Vector = Vec<Tensor>;
    type Experts = Vec<Expert>;
    type Buffer = ();
}

/// Where tensors come from.
pub(crate) trait Find {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor>;

    /// A stack of matrices that is stored as MXFP4.
    fn mxfp4(&self, name: &str, shape: [usize; 3]) -> Result<Tensor>;
}

struct Random;

impl Find for Random {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::random(name, shape))
    }

    fn mxfp4(&self, name: &str, shape: [usize; 3]) -> Result<Tensor> {
        self.tensor(name, &shape)
    }
}

pub struct Weights<S: Storage = OnDisk> {
    pub(crate) embedding: S::Matrix,
    pub(crate) layers: Vec<Layer<S>>,
    pub(crate) final_norm: S::Vector,
    /// Absent when the embedding serves as the head too.
    pub(crate) head: Option<S::Matrix>,
    mixture: Option<Mixture>,
}

/// The embedding, and the head unless it is the same matrix.
fn find_tables(config: &Config, checkpoint: &Checkpoint) -> Result<(Tensor, Option<Tensor>)> {
    let table = |name| checkpoint.tensor(name, &[config.vocab_size, config.hidden_size]);
    match (config.tied_embeddings, checkpoint.contains(EMBEDDING), checkpoint.contains(HEAD)) {
        // A tied matrix is usually saved once, under either name.
        (true, _, false) => Ok((table(EMBEDDING)?, None)),
        (true, false, true) => Ok((table(HEAD)?, None)),
        // As in transformers, a head that differs is used even if the config calls it tied.
        (tied, ..) => {
            let (embedding, head) = (table(EMBEDDING)?, table(HEAD)?);
            let is_copy = tied && head.has_values_of(&embedding)?;
            Ok((embedding, (!is_copy).then_some(head)))
        }
    }
}

pub(crate) fn load_vector<S: Storage>(
    loader: &mut impl Loader<S>,
    parts: &[Tensor],
    scale: f32,
) -> Result<S::Vector> {
    let values = Tensor::read_all(parts)?;
    loader.load_vector(values.into_iter().map(|value| value * scale).collect())
}

impl Weights {
    /// Finds every tensor that `config` calls for, so that a faulty checkpoint is refused before
    /// anything large is allocated.
    pub fn find(config: &Config, checkpoint: &Checkpoint) -> Result<Self> {
        let (embedding, head) = find_tables(config, checkpoint)?;
        let weights = Self::assemble(config, embedding, head, checkpoint)?;
        // Leaving out a layer or a bias would give wrong answers and no error. Older checkpoints
        // also hold RoPE's frequencies, which follow from the config.
        let used: HashSet<_> =
            weights.tensors(Rank::ALONE).flat_map(Tensor::stored_names).collect();
        let matters = |name: &&str| {
            (name.starts_with(LAYERS) && !name.ends_with(".inv_freq")) || name.ends_with(".bias")
        };
        if let Some(name) =
            checkpoint.names().filter(matters).filter(|&name| !used.contains(name)).min()
        {
            bail!("the checkpoint has the tensor {name}, for which config.json has no place");
        }
        Ok(weights)
    }

    /// Weights of the right shape for checks: every layer has a large effect on the logits.
    pub fn random(config: &Config) -> Result<Self> {
        let table = |name| Tensor::random(name, &[config.vocab_size, config.hidden_size]);
        let head = (!config.tied_embeddings).then(|| table(HEAD));
        Self::assemble(config, table(EMBEDDING), head, &Random)
    }

    /// Weights of the right shape for benchmarks: tokens spread over the experts, as in a trained
    /// model. Random layers add much the same to every token, so after a few of them all tokens
    /// would choose the same experts. A large embedding keeps them apart.
    pub fn dummy(config: &Config) -> Result<Self> {
        let mut weights = Self::random(config)?;
        if config.has_experts() {
            let shape = [config.vocab_size, config.hidden_size];
            weights.embedding =
                vec![Tensor::uniform(EMBEDDING, &shape, 0.0, DUMMY_EMBEDDING_SPREAD)];
        }
        Ok(weights)
    }

    fn assemble(
        config: &Config,
        embedding: Tensor,
        head: Option<Tensor>,
        source: &dyn Find,
    ) -> Result<Self> {
        let layers = (0..config.layers.len()).map(|index| Layer::find(config, index, source));
        Ok(Self {
            embedding: vec![embedding],
            layers: layers.collect::<Result<_>>()?,
            final_norm: vec![source.tensor(FINAL_NORM, &[config.hidden_size])?],
            head: head.map(|head| vec![head]),
            mixture: config.mixture,
        })
    }

    /// What they take at 16 bits each.
    pub fn bytes(&self) -> usize {
        self.bytes_of(Rank::ALONE)
    }

    /// The same for those that one rank holds.
    pub fn bytes_of(&self, rank: Rank) -> usize {
        self.tensors(rank).map(|tensor| tensor.rows * tensor.columns * size_of::<u16>()).sum()
    }

    /// The same for all of `ranks` together.
    pub fn bytes_on(&self, ranks: usize) -> usize {
        (0..ranks).map(|index| self.bytes_of(Rank { index, count: ranks })).sum()
    }

    fn share(&self, rank: Rank) -> Range<usize> {
        self.mixture.map_or(0..0, |mixture| mixture.share(rank))
    }

    fn tensors(&self, rank: Rank) -> impl Iterator<Item = &Tensor> {
        let tables = self.embedding.iter().chain(self.head.iter().flatten());
        let layers = self.layers.iter().flat_map(move |layer| layer.tensors(self.share(rank)));
        tables.chain(layers).chain(&self.final_norm)
    }

    pub(crate) fn load<S: Storage>(
        &self,
        loader: &mut impl Loader<S>,
        config: &Config,
        rank: Rank,
    ) -> Result<Weights<S>> {
        let layers = self.layers.iter().map(|layer| layer.load(loader, self.share(rank)));
        Ok(Weights {
            layers: layers.collect::<Result<_>>()?,
            embedding: loader.load_matrix(&self.embedding)?,
            // The head is linear, so scaling its input scales the logits.
            final_norm: load_vector(loader, &self.final_norm, config.logit_scale)?,
            head: self.head.as_ref().map(|head| loader.load_matrix(head)).transpose()?,
            mixture: self.mixture,
        })
    }
}

mod device;
mod dp_group;
mod examples;
mod logits_processors;
mod properties;
mod rig;
mod transfers;
mod windows;

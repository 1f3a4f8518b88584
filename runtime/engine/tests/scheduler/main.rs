mod device;
mod dp_group;
mod examples;
mod properties;
mod rig;
mod transfers;
mod windows;

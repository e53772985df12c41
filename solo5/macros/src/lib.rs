//! The attributes of `solo5::domain`, which documents them. The crate `solo5` exports them.

mod define;
mod inside;

use proc_macro::TokenStream;

/// Defines a protection domain: `#[solo5::domain(stack = BYTES, heap = BYTES)] static NAME: Domain;`
#[proc_macro_attribute]
pub fn domain(options: TokenStream, item: TokenStream) -> TokenStream {
    define::expand(options.into(), item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Puts a function, a trait or a static in a domain: `#[solo5::inside(NAME, retries = N, by = TYPE)]`
#[proc_macro_attribute]
pub fn inside(options: TokenStream, item: TokenStream) -> TokenStream {
    inside::expand(options.into(), item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// What reports, the linker and C call the domain.
fn name_of(domain: &syn::Ident) -> String {
    domain.to_string().to_lowercase()
}
